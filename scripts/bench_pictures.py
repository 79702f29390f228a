#!/usr/bin/env python3
"""Measures the time to the first token for a new picture, and for a second question about it.

Transformers runs in this process, in bfloat16 and in float32. Each --peer is a running server with OpenAI's API. The
engines take turns, and each round has a new picture. At the end, a stream runs beside a picture, to show its longest
gap. It needs pillow, torchvision and transformers.
"""

import argparse
import base64
import io
import itertools
import os
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from serving import Server, serve, stream

QUESTIONS = ("Describe this picture.", "Which colours does it have?")
FLAGS = {"flowrig, bf16": [], "flowrig, int8": ["--quantization", "int8"]}


def picture(seed: int, width: int, height: int) -> bytes:
    chance = random.Random(seed)
    canvas = Image.new("RGB", (width, height), "white")
    for _ in range(40):
        centre = (chance.randrange(width), chance.randrange(height))
        ImageDraw.Draw(canvas).circle(centre, chance.randrange(height // 4), fill=tuple(chance.randbytes(3)))
    canvas.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def ask_server(server: Server, jpeg: bytes, question: str) -> None:
    url = "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    list(stream(server, "/v1/chat/completions", {"messages": [{"role": "user", "content": content}], "max_tokens": 1}))


def ask_transformers(processor: Any, model: Any, jpeg: bytes, question: str) -> None:
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=prompt, images=[Image.open(io.BytesIO(jpeg))], return_tensors="pt")
    model.generate(**inputs.to(model.dtype), max_new_tokens=1, do_sample=False)


def longest_gap(server: Server, jpeg: bytes) -> float:
    """Returns the longest time between two tokens of a stream, from when a picture is sent until it is answered."""
    events = stream(server, "/v1/completions", {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True})
    next(events)
    with ThreadPoolExecutor(1) as client:
        times = [time.perf_counter()]
        asking = client.submit(ask_server, server, jpeg, QUESTIONS[0])
        while not asking.done():
            next(events)
            times.append(time.perf_counter())
        asking.result()
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--size", type=int, nargs=2, default=(1024, 768), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", nargs=2, action="append", default=[], metavar=("NAME", "URL"))
    options = parser.parse_args()

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    processor = AutoProcessor.from_pretrained(options.model)
    engines: dict[str, Callable[[bytes, str], None]] = {}
    for dtype in ("bfloat16", "float32"):
        model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=dtype)
        engines[f"Transformers, {dtype}"] = partial(ask_transformers, processor, model)
    with ExitStack() as stack:
        start = partial(serve, options.binary, options.model, "--device", "cpu")
        own = {name: stack.enter_context(start(*flags)) for name, flags in FLAGS.items()}
        servers = own | {name: Server(url, 0) for name, url in options.peer}
        engines |= {name: partial(ask_server, server) for name, server in servers.items()}
        times = defaultdict(list)
        for seed, (name, ask) in itertools.product(range(options.rounds), engines.items()):
            jpeg = picture(seed, *options.size)
            # Transformers keeps nothing between two calls.
            for question in QUESTIONS if name in servers else QUESTIONS[:1]:
                begun = time.perf_counter()
                ask(jpeg, question)
                times[name, question].append(time.perf_counter() - begun)
        for (name, question), seconds in times.items():
            spread = f"{min(seconds):.3f} to {max(seconds):.3f}"
            print(f"{name:24} question {QUESTIONS.index(question) + 1}: {statistics.median(seconds):.3f} s ({spread})")
        unseen = picture(options.rounds, *options.size)
        for name, server in own.items():
            print(f"{name:24} longest gap beside a picture: {longest_gap(server, unseen):.3f} s")


if __name__ == "__main__":
    main()
