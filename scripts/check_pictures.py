#!/usr/bin/env python3
"""Compares a running server's prompts with pictures, and its log-probabilities, with those of float32 Transformers.

The prompt's ids must be the same. The log-probabilities must be within a mean of 0.03, over the tokens that follow the
last picture, which include an answer that describes it. Then the official clients each send a picture.

Needs torch, torchvision, pillow, num2words, transformers, openai and anthropic. Transformers takes seconds for each
crop, so its results are kept in the file --reference, and computed only if that lacks them.
"""

import argparse
import base64
import functools
import hashlib
import io
import json
import sys
import urllib.request
from pathlib import Path
from typing import Any

import anthropic
import openai
from PIL import Image, ImageDraw

MAX_MEAN_DIFFERENCE = 0.03
QUESTION = "What shapes and colours do you see?"


def draw(width: int, height: int, colour: str, file_format: str = "PNG") -> str:
    """Returns the data URL of a disc and a black square on a gradient."""
    picture = Image.linear_gradient("L").resize((width, height)).point(lambda value: 255 - value // 4).convert("RGB")
    pen, side = ImageDraw.Draw(picture), min(width, height)
    pen.ellipse((side * 0.1, side * 0.1, side * 0.7, side * 0.7), fill=colour)
    pen.rectangle((width - side * 0.3, height - side * 0.3, width - side * 0.05, height - side * 0.05), fill="black")
    file = io.BytesIO()
    picture.save(file, file_format)
    return f"data:image/{file_format.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def text(words: str) -> dict[str, Any]:
    return {"type": "text", "text": words}


def turn(url: str, colour: str) -> list[dict[str, Any]]:
    answer = (
        f"The image shows a large {colour} circle at the top left, and a small black square at the bottom right. "
        "The background is white at the top and fades to light grey. There is no text, and there are no people."
    )
    question = [{"type": "image_url", "image_url": {"url": url}}, text(QUESTION)]
    return [{"role": "user", "content": question}, {"role": "assistant", "content": [text(answer)]}]


def conversations() -> dict[str, list[dict[str, Any]]]:
    return {
        "4 by 3, as a JPEG": turn(draw(640, 480, "red", "JPEG"), "red"),
        "tall and small": turn(draw(61, 150, "green"), "green"),
        "wide and large": turn(draw(2500, 601, "blue"), "blue"),
        "two pictures": turn(draw(800, 190, "red"), "red") + turn(draw(120, 500, "yellow"), "yellow"),
    }


def call(url: str, body: dict[str, Any] | None = None) -> Any:
    data = json.dumps(body).encode() if body else None
    with urllib.request.urlopen(urllib.request.Request(url, data, {"Content-Type": "application/json"})) as reply:
        return json.load(reply)


@functools.cache
def load(name: str) -> tuple[Any, Any]:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    return AutoProcessor.from_pretrained(name), AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)


def compute_reference(name: str, messages: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the prompt's ids, and the log-probabilities of those after the last placeholder."""
    import torch

    def for_processor(part: dict[str, Any]) -> dict[str, Any]:
        return {"type": "image", "url": part["image_url"]["url"]} if part["type"] == "image_url" else part

    processor, model = load(name)
    chat = [{**message, "content": [for_processor(part) for part in message["content"]]} for message in messages]
    inputs = processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")
    tokens = inputs["input_ids"][0]
    count = tokens.tolist()[::-1].index(model.config.image_token_id)
    with torch.no_grad():
        logits = model(**inputs, logits_to_keep=count + 1).logits[0, -count - 1 : -1]
    logprobs = logits.log_softmax(-1).gather(1, tokens[-count:, None])[:, 0]
    return {"tokens": tokens.tolist(), "logprobs": logprobs.tolist()}


def reference(path: Path, name: str, messages: list[dict[str, Any]]) -> Any:
    kept = json.loads(path.read_text()) if path.exists() else {}
    key = hashlib.sha256(json.dumps([name, messages]).encode()).hexdigest()
    if key not in kept:
        kept[key] = compute_reference(name, messages)
        path.write_text(json.dumps(kept))
    return kept[key]


def compare(url: str, case: str, messages: list[dict[str, Any]], expected: Any) -> bool:
    settings = {"add_generation_prompt": False, "max_tokens": 1, "prompt_logprobs": 0, "return_token_ids": True}
    reply = call(f"{url}/v1/chat/completions", {"messages": messages, **settings})
    tokens, count = reply["prompt_token_ids"], len(expected["logprobs"])
    scored = zip(reply["prompt_logprobs"][-count:], tokens[-count:], expected["logprobs"], strict=True)
    differences = [abs(entry[str(token)]["logprob"] - wanted) for entry, token, wanted in scored]
    mean, same_ids = sum(differences) / count, tokens == expected["tokens"]
    figures = {"mean_difference": round(mean, 4), "max_difference": round(max(differences), 4)}
    print(json.dumps({"case": case, "tokens": len(tokens), "same_ids": same_ids, "scored": count, **figures}))
    return bool(same_ids and mean <= MAX_MEAN_DIFFERENCE)


def check_clients(url: str, name: str) -> bool:
    """Returns whether all three APIs give one reply to one picture."""
    picture = draw(800, 190, "red")
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    common: dict[str, Any] = {"model": name, "extra_body": {"temperature": 0}}
    chat: Any = turn(picture, "red")[:1]
    parts = [{"type": "input_image", "image_url": picture, "detail": "auto"}, {"type": "input_text", "text": QUESTION}]
    items: Any = [{"role": "user", "content": parts}]
    source = {"type": "base64", "media_type": "image/png", "data": picture.split(",")[1]}
    blocks: Any = [{"role": "user", "content": [{"type": "image", "source": source}, text(QUESTION)]}]
    message = anthropic.Anthropic(base_url=url, api_key="none").messages.create(
        messages=blocks, max_tokens=24, **common
    )
    replies = {
        client.chat.completions.create(messages=chat, max_tokens=24, **common).choices[0].message.content,
        client.responses.create(input=items, max_output_tokens=24, **common).output_text,
        "".join(block.text for block in message.content if block.type == "text"),
    }
    print(json.dumps({"replies": list(replies)}))
    return len(replies) == 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="a server of the model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--reference", type=Path, default=Path("target/pictures-reference.json"))
    args = parser.parse_args()

    cases = {case: (chat, reference(args.reference, args.model, chat)) for case, chat in conversations().items()}
    results = [compare(args.url, case, chat, expected) for case, (chat, expected) in cases.items()]
    results.append(check_clients(args.url, call(f"{args.url}/v1/models")["data"][0]["id"]))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
