"""Collects the target's own greedy replies from a server."""

import json
import random
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from eagle3.prompts import write_prompts
from serving import Server

CLIENTS = 128
REPLY_TOKENS = 192


@dataclass
class Conversation:
    tokens: list[int]
    reply_start: int


def post(server: Server, route: str, bodies: list[dict[str, Any]]) -> list[dict[str, Any]]:
    def post_one(body: dict[str, Any]) -> dict[str, Any]:
        with urllib.request.urlopen(server.url + route, json.dumps(body).encode()) as response:
            return dict(json.load(response))

    with ThreadPoolExecutor(CLIENTS) as pool:
        try:
            return list(pool.map(post_one, bodies))
        except urllib.error.HTTPError as error:
            sys.exit(f"the server refused a prompt: {error.read().decode()}")


def invent_prompts(server: Server, tokenizer: Any, count: int, seed: int) -> list[str]:
    rng = random.Random(seed)
    marker = "\N{OBJECT REPLACEMENT CHARACTER}"
    user_turn = tokenizer.apply_chat_template([{"role": "user", "content": marker}], tokenize=False).split(marker)[0]

    def write(openings: list[str], max_tokens: int, as_user: bool) -> list[str]:
        sampling = {"max_tokens": max_tokens, "temperature": 0.9, "top_k": 100, "min_tokens": max_tokens // 3}
        prompts = [tokenizer.encode(user_turn * as_user + text, add_special_tokens=not as_user) for text in openings]
        bodies = [{"prompt": prompt, "seed": rng.getrandbits(31), **sampling} for prompt in prompts]
        answers = post(server, "/v1/completions", bodies)
        return [text + answer["choices"][0]["text"] for text, answer in zip(openings, answers, strict=True)]

    return write_prompts(write, count, rng)


def collect_replies(server: Server, prompts: list[str]) -> list[Conversation]:
    greedy = {"max_tokens": REPLY_TOKENS, "temperature": 0, "return_token_ids": True}
    bodies = [{"messages": [{"role": "user", "content": prompt}], **greedy} for prompt in prompts]
    choices = [answer["choices"][0] for answer in post(server, "/v1/chat/completions", bodies)]
    return [Conversation(c["prompt_token_ids"] + c["token_ids"], len(c["prompt_token_ids"])) for c in choices]


def save_conversations(conversations: list[Conversation], path: Path) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps([asdict(conversation) for conversation in conversations]))
    partial.replace(path)


def load_conversations(path: Path) -> list[Conversation]:
    return [Conversation(**fields) for fields in json.loads(path.read_text())]
