#!/usr/bin/env python3
"""Checks that OpenAI's, LangChain's and Cohere's clients work unmodified, on tiny models.

Usage: check_embedding_clients.py BINARY
"""

import base64
import json
import tempfile
from pathlib import Path
from typing import Any

import cohere
import openai
import tiktoken
import tiktoken.registry
from langchain_openai import OpenAIEmbeddings
from pydantic import SecretStr

from serving import Server, arguments, run_checks, serve

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures" / "pooling"
KEY = "secret"
FLAGS = ("--served-model-name", "tiny", "--api-key", KEY, "--threads", "1")
EMBEDDED: list[dict[str, Any]] = json.loads((FIXTURES / "bert" / "expected.json").read_text())
PLAIN = [case for case in EMBEDDED if not case["prompt_name"]]
TEXTS = [case["input"] for case in PLAIN]
PAIRS: list[dict[str, Any]] = json.loads((FIXTURES / "bert-cross" / "expected.json").read_text())


def assert_embedded(vectors: Any, cases: list[dict[str, Any]]) -> None:
    for vector, case in zip(vectors, cases, strict=True):
        assert all(abs(one - other) < 2e-4 for one, other in zip(vector, case["result"], strict=True)), case["input"]


def install_vocabulary(path: Path) -> None:
    """Puts a small vocabulary in the place of cl100k_base, which tiktoken would download, and saves it."""
    tokens = [bytes([byte]) for byte in range(256)] + [b"th", b"the", b"er"]
    ranks = {token: rank for rank, token in enumerate(tokens)}
    encoding = tiktoken.Encoding("cl100k_base", pat_str=r"\s?\S+|\s+", mergeable_ranks=ranks, special_tokens={})
    tiktoken.registry.ENCODINGS["cl100k_base"] = encoding
    path.write_text("".join(f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()))


def langchain(server: Server, **options: Any) -> OpenAIEmbeddings:
    return OpenAIEmbeddings(model="tiny", base_url=f"{server.url}/v1", api_key=SecretStr(KEY), **options)


def check_openai(server: Server) -> None:
    reply = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY).embeddings.create(model="tiny", input=TEXTS)
    assert_embedded([item.embedding for item in reply.data], PLAIN)
    assert reply.usage.total_tokens == sum(len(case["tokens"]) for case in PLAIN)


def check_langchain_with_texts(server: Server) -> None:
    assert_embedded(langchain(server, check_embedding_ctx_length=False).embed_documents(TEXTS), PLAIN)


def check_langchains_ids_are_refused(server: Server) -> None:
    try:
        langchain(server).embed_documents(TEXTS)
    except openai.BadRequestError as error:
        assert "check_embedding_ctx_length=False" in error.message, error
    else:
        raise AssertionError("tiktoken's ids were taken for the model's")


def check_langchain_with_its_defaults(server: Server) -> None:
    assert_embedded(langchain(server).embed_documents(TEXTS), PLAIN)
    assert_embedded([langchain(server).embed_query(TEXTS[1])], PLAIN[1:2])


def check_cohere_embed(server: Server) -> None:
    [query] = [case for case in EMBEDDED if case["prompt_name"] == "query"]
    client = cohere.ClientV2(KEY, base_url=server.url)
    reply = client.embed(model="tiny", texts=[query["input"]], input_type="search_query", embedding_types=["float"])
    assert_embedded(reply.embeddings.float_, [query])


def check_cohere_rerank(server: Server) -> None:
    query = PAIRS[0]["input"][0]
    documents = [case["input"][1] for case in PAIRS]
    order = sorted(range(len(PAIRS)), key=lambda index: -float(PAIRS[index]["result"][0]))[:3]
    first = cohere.Client(KEY, base_url=server.url).rerank(query=query, documents=documents, top_n=3)
    second = cohere.ClientV2(KEY, base_url=server.url).rerank(model="tiny", query=query, documents=documents, top_n=3)
    replies: list[Any] = [first, second]
    for reply in replies:
        assert [result.index for result in reply.results] == order
        assert all(abs(result.relevance_score - PAIRS[result.index]["result"][0]) < 2e-4 for result in reply.results)


def main() -> None:
    binary, *_ = arguments(__doc__)
    embedder = str(FIXTURES / "bert")
    with tempfile.TemporaryDirectory() as folder:
        vocabulary = Path(folder, "small.tiktoken")
        install_vocabulary(vocabulary)
        with serve(binary, embedder, *FLAGS) as server:
            run_checks(server, check_openai, check_cohere_embed)
            run_checks(server, check_langchain_with_texts, check_langchains_ids_are_refused)
        with serve(binary, embedder, *FLAGS, "--tiktoken-vocabulary", str(vocabulary)) as server:
            run_checks(server, check_langchain_with_its_defaults)
    with serve(binary, str(FIXTURES / "bert-cross"), *FLAGS) as server:
        run_checks(server, check_cohere_rerank)


if __name__ == "__main__":
    main()
