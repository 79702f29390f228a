#!/usr/bin/env python3
"""Measures what speculation gains, and checks that it changes no token.

A plain server and one for each --speculative-config run side by side, and take turns on each prompt. Without
--questions, the prompts ask for a copy of a text. With it, they are the first turns of Spec-Bench's question file.
"""

import argparse
import json
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from serving import Server, serve, stream

SOURCE = Path(__file__).resolve().parent.parent / "LICENSE"
PASSAGE_WORDS, PASSAGES = 130, 4
# Spec-Bench's other categories are the ten questions each of MT-Bench.
TASKS = ("translation", "summarization", "qa", "math_reasoning", "rag")


def copying_prompts() -> dict[str, list[str]]:
    words = SOURCE.read_text(encoding="utf-8").split()
    starts = range(0, len(words) - PASSAGE_WORDS, len(words) // PASSAGES)
    passages = [" ".join(words[start : start + PASSAGE_WORDS]) for start in starts]
    return {"copy": [f"Repeat this text exactly, word for word:\n\n{passage}" for passage in passages]}


def spec_bench_prompts(path: Path, count: int) -> dict[str, list[str]]:
    tasks = defaultdict(list)
    for line in filter(str.strip, path.read_text(encoding="utf-8-sig").splitlines()):
        question = json.loads(line)
        tasks[question["category"] if question["category"] in TASKS else "chat"].append(question["turns"][0])
    return {task: prompts[:: max(1, len(prompts) // count)][:count] for task, prompts in tasks.items()}


def answer(server: Server, prompt: str, options: argparse.Namespace) -> tuple[str, int, float]:
    """Returns the reply's text, and the number of tokens and of seconds after its first token."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": options.max_tokens}
    body |= {"temperature": options.temperature, "seed": 1}
    text, start, tokens = "", 0.0, 0
    for event in stream(server, "/v1/chat/completions", {**body, "stream_options": {"include_usage": True}}):
        text += "".join(choice["delta"].get("content") or "" for choice in event["choices"])
        start = start or (time.perf_counter() if text else 0.0)
        tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
    return text, tokens - 1, time.perf_counter() - start if start else 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `flowrig serve`.")
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("--speculative-config", action="append", help="JSON, once for each server; n-grams by default")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--per-task", type=int, default=8, help="questions, evenly spaced")
    parser.add_argument("--max-tokens", type=int, default=128)
    options, flags = parser.parse_known_args()
    tasks = spec_bench_prompts(options.questions, options.per_task) if options.questions else copying_prompts()
    configs = options.speculative_config or ['{"method": "ngram"}']
    methods = {f"{index}:{json.loads(own).get('method', 'model')}": own for index, own in enumerate(configs, 1)}

    with ExitStack() as stack:
        servers = {"plain": stack.enter_context(serve(options.binary, options.model, *flags))}
        for name, method in methods.items():
            config = ["--speculative-config", method]
            servers[name] = stack.enter_context(serve(options.binary, options.model, *flags, *config))
        totals: dict[str, float] = defaultdict(float)
        for task, prompts in tasks.items():
            tokens, seconds = 0, dict.fromkeys(servers, 0.0)
            for prompt in prompts:
                answers = {name: answer(server, prompt, options) for name, server in servers.items()}
                assert len({reply[:2] for reply in answers.values()}) == 1, f"the replies differ: {answers}"
                tokens += answers["plain"][1]
                for name, (_, _, own) in answers.items():
                    seconds[name] += own
                    totals[name] += own
            gains = ", ".join(f"{name} {seconds['plain'] / seconds[name]:.2f}x" for name in methods)
            print(f"{task}: {tokens} tokens at {tokens / seconds['plain']:.1f} a second; {gains}", flush=True)
        for name in methods:
            counts = ("accepted_tokens", "draft_tokens", "drafts")
            accepted, verified, steps = (servers[name].metric(f"spec_decode_num_{of}_total") for of in counts)
            print(
                f"{name}: {totals['plain'] / totals[name]:.2f}x in all; "
                f"{accepted:.0f} of {verified:.0f} draft tokens were accepted, in {steps:.0f} steps"
            )


if __name__ == "__main__":
    main()
