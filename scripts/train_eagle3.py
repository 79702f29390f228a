#!/usr/bin/env python3
"""Trains an EAGLE-3 head for a Llama-like chat model, on a CPU. It needs torch and Transformers.

The model answers prompts on a flowrig server, and the head learns to draft those replies. Replies, features and a
checkpoint are kept in --work. A later run goes on from there, also with more --shards or --steps, so each model and
each file of prompts needs a folder of its own.
"""

import argparse
import json
import random
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from eagle3.evaluation import report
from eagle3.export import draft_vocabulary, export
from eagle3.features import Example, load_examples, load_target
from eagle3.head import Frozen, Weights
from eagle3.initial import freeze, initial_weights, token_frequencies
from eagle3.replies import collect_replies, invent_prompts, load_conversations, save_conversations
from eagle3.training import train
from serving import Server, serve

SHARD_PROMPTS = 400
HELD_OUT_PROMPTS = 120
HELD_OUT_SEED = 1_000_000

# A shard is some prompts, or the seed from which the model writes them.
Shards = dict[str, list[str] | int]


def read_prompts(path: Path, least: int) -> list[str]:
    try:
        prompts = [json.loads(line) for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {path} as JSON lines: {error}")
    if not all(isinstance(prompt, str) for prompt in prompts):
        sys.exit(f"each line of {path} must be a JSON string")
    if len(set(prompts)) < least:
        sys.exit(f"{path} has {len(set(prompts))} different prompts, and needs at least {least}")
    return list(dict.fromkeys(prompts))


def plan_shards(options: argparse.Namespace) -> Shards:
    shards: Shards = {"held-out": HELD_OUT_SEED, **{str(seed): seed for seed in range(options.shards)}}
    if options.prompts:
        prompts = read_prompts(options.prompts, 2 * HELD_OUT_PROMPTS)
        random.Random(0).shuffle(prompts)
        starts = range(HELD_OUT_PROMPTS, len(prompts), SHARD_PROMPTS)
        shards = {"held-out": prompts[:HELD_OUT_PROMPTS]}
        shards |= {str(index): prompts[start : start + SHARD_PROMPTS] for index, start in enumerate(starts)}
    return shards | ({"test": read_prompts(options.test_prompts, 1)} if options.test_prompts else {})


def write_replies(options: argparse.Namespace, flags: list[str], shards: Shards) -> None:
    with ExitStack() as stack:

        @cache
        def server() -> Server:
            return stack.enter_context(serve(options.binary, options.model, *flags))

        tokenizer = AutoTokenizer.from_pretrained(options.model)
        for name, prompts in shards.items():
            path = options.work / f"replies-{name}.json"
            if path.exists():
                continue
            if isinstance(prompts, int):
                count = HELD_OUT_PROMPTS if name == "held-out" else SHARD_PROMPTS
                prompts = list(dict.fromkeys(invent_prompts(server(), tokenizer, count, prompts)))
            save_conversations(collect_replies(server(), prompts), path)
            print(f"wrote {path}", flush=True)


def gather_examples(target: Any, work: Path, shards: Shards) -> tuple[list[Example], dict[str, list[Example]]]:
    """Returns the examples to train on, and those to report on."""
    examples = {}
    for name in shards:
        conversations = load_conversations(work / f"replies-{name}.json")
        examples[name] = load_examples(target, conversations, work / f"features-{name}.pt")
        print(f"shard {name}: {sum(len(example.tokens) for example in examples[name])} tokens", flush=True)
    unseen = {name: examples.pop(name) for name in shards if not name.isdigit()}
    training = [example for shard in examples.values() for example in shard]
    random.Random(0).shuffle(training)
    return training, unseen


def train_or_resume(target: Any, examples: list[Example], checkpoint: Path, steps: int) -> tuple[Weights, Frozen]:
    if checkpoint.exists():
        done, weights, bases = torch.load(checkpoint)
        frozen = Frozen(target.config, **bases)
        frozen.frequencies = token_frequencies(examples, target.config.vocab_size)
    else:
        torch.manual_seed(0)
        frozen = freeze(target, examples)
        done, weights = 0, initial_weights(frozen, examples)
    # The weights mean nothing without the bases that they were trained in.
    bases = {name: value for name, value in vars(frozen).items() if name != "config"}
    for step in train(weights, frozen, examples, range(done, steps)):
        partial = checkpoint.with_suffix(".partial")
        torch.save((step, weights, bases), partial)
        partial.replace(checkpoint)
    return weights, frozen


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `flowrig serve`.")
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("output", type=Path, help="the head's folder")
    parser.add_argument("--work", type=Path, required=True, help="a folder for what the stages make")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompts", type=Path, help="your prompts, each a JSON string on a line")
    source.add_argument("--shards", type=positive, default=8, help=f"the model writes {SHARD_PROMPTS} prompts for each")
    parser.add_argument("--test-prompts", type=Path, help="more prompts to report on, in the same format")
    parser.add_argument("--steps", type=positive, default=1500, help="in all, with those of earlier runs")
    parser.add_argument("--draft-vocab-size", type=positive, default=8192)
    options, flags = parser.parse_known_args()

    shards = plan_shards(options)
    options.work.mkdir(parents=True, exist_ok=True)
    write_replies(options, flags, shards)
    target = load_target(options.model)
    examples, unseen = gather_examples(target, options.work, shards)
    weights, frozen = train_or_resume(target, examples, options.work / "checkpoint.pt", options.steps)
    vocabulary = draft_vocabulary(frozen, options.draft_vocab_size)
    export(weights, frozen, vocabulary, options.output)
    for name, part in unseen.items():
        print(f"{name}: {report(weights, frozen, vocabulary, part)}", flush=True)


if __name__ == "__main__":
    main()
