#!/usr/bin/env python3
"""Sends 20,000 good, bad and abandoned requests over 1,000 connections to a tiny model with too small a KV cache.

soak_server.py FLOWRIG_BINARY

Every reply must equal the one that an idle server gave, or be the right error.
"""

import asyncio
import json
import random
import resource
import time
from collections import Counter
from typing import Any

import aiohttp

from serving import TINY_MODEL, Server, arguments, memory_mb, serve

CONNECTIONS, REQUESTS = 1000, 20_000
# The cache holds 416 tokens, and the queue fewer requests than there are connections.
FLAGS = ["--kv-cache-memory-bytes", "160K", "--max-num-queued-reqs", "900", "--threads", "1"]
MALFORMED = [b"", b"{", b"[]", b"\xff\xfe", b'{"prompt": 1}', b'{"prompt": "a", "top_p": 7}', b"[" * 100_000]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}


def make_body(seed: int) -> dict[str, Any]:
    rng = random.Random(seed)
    prompt = [7 + seed % 3] * rng.randrange(60) + [rng.randrange(3, 400) for _ in range(rng.randrange(1, 30))]
    extras: Any = rng.choice([{}, {"n": 2}, {"stop": "e"}, {"logprobs": 2}, {"guided_json": SCHEMA}, {"priority": -1}])
    return {"prompt": prompt, "seed": seed, "max_tokens": rng.randrange(1, 80), **extras}


async def texts(response: aiohttp.ClientResponse, is_streamed: bool) -> dict[int, str]:
    if is_streamed:
        *events, done, _ = (await response.text()).split("\n\n")
        assert done == "data: [DONE]"
        replies = [json.loads(event.removeprefix("data: ")) for event in events]
    else:
        replies = [await response.json()]
    joined: dict[int, str] = {}
    for choice in (choice for reply in replies for choice in reply["choices"]):
        joined[choice["index"]] = joined.get(choice["index"], "") + choice["text"] + (choice["finish_reason"] or "")
    return joined


class Soak:
    def __init__(self, server: Server, session: aiohttp.ClientSession) -> None:
        self.server, self.session, self.url = server, session, f"{server.url}/v1/completions"
        self.expected: list[dict[int, str]] = []
        self.outcomes: Counter[str] = Counter()
        self.memory: list[float] = []

    async def refused(self, body: bytes, words: str) -> str:
        async with self.session.post(self.url, data=body) as response:
            message = (await response.json())["error"]["message"]
            assert words in message if response.status == 400 else "queue is full" in message, message
            return str(response.status)

    async def one(self, rng: random.Random) -> str:
        kind, seed, is_streamed = rng.random(), rng.randrange(len(self.expected)), rng.random() < 0.5
        if kind < 0.08:
            return await self.refused(rng.choice(MALFORMED), "")
        if kind < 0.10:
            return await self.refused(json.dumps({"prompt": [5] * 450}).encode(), "KV cache holds")
        if kind < 0.12:
            _, writer = await asyncio.open_connection(*self.server.url.removeprefix("http://").split(":"))
            writer.write(b'POST /v1/completions HTTP/1.1\r\nHost: [::1]\r\nContent-Length: 99\r\n\r\n{"prompt"')
            writer.close()
            return "left while sending"
        patience = aiohttp.ClientTimeout(total=rng.uniform(0.01, 3) if kind < 0.2 else 900)
        try:
            body = make_body(seed) | {"stream": is_streamed}
            async with self.session.post(self.url, json=body, timeout=patience) as response:
                if response.status == 503:
                    assert "queue is full" in await response.text()
                    await asyncio.sleep(1)
                    return "503"
                if is_streamed and kind < 0.3:
                    await response.content.readline()
                    response.close()
                    return "left in mid-stream"
                assert await texts(response, is_streamed) == self.expected[seed], body
                return "correct"
        except asyncio.TimeoutError:
            assert kind < 0.2, "a request was never answered"
            return "left while waiting"

    async def client(self, index: int) -> None:
        rng = random.Random(index)
        for _ in range(REQUESTS // CONNECTIONS):
            outcome = await self.one(rng)
            self.outcomes[outcome] += 1
            if self.outcomes.total() % (REQUESTS // 10) == 0:
                self.memory.append(round(memory_mb(self.server.pid), 1))

    async def run(self) -> None:
        for seed in range(300):
            async with self.session.post(self.url, json=make_body(seed)) as response:
                self.expected.append(await texts(response, is_streamed=False))
        await asyncio.gather(*map(self.client, range(CONNECTIONS)))


async def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with serve(arguments(__doc__)[0], TINY_MODEL, *FLAGS) as server:
        start = time.monotonic()
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            soak = Soak(server, session)
            await soak.run()
        await asyncio.sleep(1)
        preemptions = server.metric("num_preemptions_total")
        print(f"{time.monotonic() - start:.0f} s, {preemptions:.0f} preemptions, {dict(soak.outcomes)}")
        print(f"resident MB after each tenth: {soak.memory}")
        for name in ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]:
            assert server.metric(name) == 0, name
        assert preemptions > 0 and soak.outcomes["correct"] > REQUESTS / 3
        assert max(soak.memory[5:]) < 1.1 * max(soak.memory[:5]), "memory grows"


if __name__ == "__main__":
    asyncio.run(main())
