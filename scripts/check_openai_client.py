#!/usr/bin/env python3
"""Serves a real model and uses it through the official `openai` client.

check_openai_client.py FLOWRIG_BINARY [FLAGS FOR `flowrig serve`]
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import openai

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION: Any = [{"role": "user", "content": "What is the capital of France?"}]


@contextmanager
def server(binary: str, flags: list[str]) -> Iterator[str]:
    with subprocess.Popen(
        [binary, "serve", MODEL, "--port", "0", *flags], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            for line in process.stderr or []:
                print(line, end="")
                if ready := re.search(r"ready in .* at (\S+)", line):
                    yield ready[1]
                    return
            sys.exit("the server did not start")
        finally:
            process.terminate()


def check_models(client: openai.OpenAI) -> None:
    assert [model.id for model in client.models.list()] == [MODEL]


def check_chat(client: openai.OpenAI) -> None:
    settings: dict[str, Any] = {"model": MODEL, "messages": QUESTION, "temperature": 0, "max_completion_tokens": 200}
    whole = client.chat.completions.create(**settings)
    text = whole.choices[0].message.content
    assert "Paris" in text and whole.choices[0].finish_reason == "stop", whole

    *chunks, last = client.chat.completions.create(**settings, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert last.usage and last.usage.total_tokens == whole.usage.total_tokens and not last.choices
    assert last.usage.prompt_tokens_details and last.usage.prompt_tokens_details.cached_tokens

    stopped = client.chat.completions.create(**settings, stop=["Paris"])
    assert stopped.choices[0].message.content == text[: text.index("Paris")]


def check_scoring(client: openai.OpenAI) -> None:
    prompts = ["The capital of France is Paris", "The capital of France is cheese"]
    reply = client.completions.create(model=MODEL, prompt=prompts, echo=True, logprobs=1, max_tokens=0)
    assert [choice.text for choice in reply.choices] == prompts
    paris, cheese = (choice.model_dump()["logprobs"]["token_logprobs"][-1] for choice in reply.choices)
    assert paris > cheese + 5, (paris, cheese)


def check_same_bits(client: openai.OpenAI) -> None:
    def ask(seed: int) -> Any:
        messages: Any = [{"role": "user", "content": "Tell me a story." + " Make it good." * seed}]
        return client.chat.completions.create(
            model=MODEL, messages=messages, seed=seed, max_tokens=24, logprobs=True, top_logprobs=3
        ).choices

    with ThreadPoolExecutor(8) as clients:
        together = list(clients.map(ask, range(8)))
    assert together == [ask(seed) for seed in range(8)]


def check_errors(client: openai.OpenAI) -> None:
    cases: list[tuple[dict[str, Any], type[openai.APIStatusError], str]] = [
        ({"model": MODEL, "top_p": 3}, openai.BadRequestError, "top_p"),
        ({"model": MODEL, "max_tokens": 10**6}, openai.BadRequestError, "maximum context length"),
        ({"model": "other"}, openai.NotFoundError, "other"),
    ]
    for settings, kind, words in cases:
        try:
            client.chat.completions.create(messages=QUESTION, **settings)
        except kind as error:
            assert words in error.message, error
        else:
            raise AssertionError(f"{settings} was accepted")


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with server(sys.argv[1], sys.argv[2:]) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
        for check in [check_models, check_chat, check_scoring, check_same_bits, check_errors]:
            check(client)
            print(f"{check.__name__}: ok")


if __name__ == "__main__":
    main()
