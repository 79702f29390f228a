#!/usr/bin/env python3
"""Serves a real model and uses it through the official `openai` client.

check_openai_client.py FLOWRIG_BINARY [FLAGS FOR `flowrig serve`]
"""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import openai
from pydantic import BaseModel, Field

from serving import MODEL, arguments, run_checks, serve

QUESTION: Any = [{"role": "user", "content": "What is the capital of France?"}]


class Weather(BaseModel):
    """Gives the weather in a city."""

    city: str = Field(max_length=20)
    unit: Literal["celsius", "fahrenheit"]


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


def check_structured_output(client: openai.OpenAI) -> None:
    reply = client.chat.completions.parse(model=MODEL, messages=QUESTION, response_format=Weather, temperature=0)
    assert isinstance(reply.choices[0].message.parsed, Weather)


def check_streamed_calls(client: openai.OpenAI) -> None:
    tools = [openai.pydantic_function_tool(Weather)]
    with client.chat.completions.stream(
        model=MODEL, messages=QUESTION, tools=tools, tool_choice="required", parallel_tool_calls=False, temperature=0
    ) as stream:
        choice = stream.get_final_completion().choices[0]
    [call] = choice.message.tool_calls or []
    assert isinstance(call.function.parsed_arguments, Weather) and choice.finish_reason == "tool_calls"


def check_allowed_tools(client: openai.OpenAI) -> None:
    tools = [openai.pydantic_function_tool(Weather, name=name) for name in ["today", "tomorrow"]]
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "tomorrow"}}]}
    choice: Any = {"type": "allowed_tools", "allowed_tools": allowed}
    reply = client.chat.completions.create(
        model=MODEL, messages=QUESTION, tools=tools, tool_choice=choice, parallel_tool_calls=False, temperature=0
    )
    [call] = reply.choices[0].message.tool_calls or []
    assert call.type == "function" and call.function.name == "tomorrow" and reply.system_fingerprint, reply


def check_responses(client: openai.OpenAI) -> None:
    settings: dict[str, Any] = {"model": MODEL, "temperature": 0, "max_output_tokens": 200}
    whole = client.responses.create(**settings, input=QUESTION[0]["content"])
    type(whole).model_validate(whole.model_dump())
    with client.responses.stream(**settings, input=QUESTION) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        assert "Paris" in text and text == whole.output_text == stream.get_final_response().output_text
    assert isinstance(client.responses.parse(**settings, input=QUESTION, text_format=Weather).output_parsed, Weather)

    settings["tools"] = [{"type": "function", "name": "weather", "parameters": Weather.model_json_schema()}]
    named: Any = {"type": "function", "name": "weather"}
    *events, last = client.responses.create(**settings, input=QUESTION, tool_choice=named, stream=True)
    for event in [*events, last]:
        type(event).model_validate(event.model_dump())
    [call] = last.response.output
    Weather.model_validate_json(call.arguments)
    result: Any = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    written = client.responses.create(**settings, input=[*QUESTION, call, result])
    chained = client.responses.create(**settings, input=[result], previous_response_id=last.response.id)
    assert written.output and chained.output_text == written.output_text
    assert client.responses.retrieve(chained.id) == chained
    client.responses.delete(chained.id)

    digits = {"type": "grammar", "syntax": "regex", "definition": "[0-9]{3}"}
    dial = {"type": "custom", "name": "dial", "format": digits}
    settings["tools"] = [{"type": "namespace", "name": "phone", "description": "A phone", "tools": [dial]}]
    named = {"type": "custom", "name": "dial"}
    *events, last = client.responses.create(**settings, input=QUESTION, tool_choice=named, stream=True)
    for event in [*events, last]:
        type(event).model_validate(event.model_dump())
    [call] = last.response.output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "phone", "dial") and call.input.isdigit()


def check_conversation_is_cached(client: openai.OpenAI) -> None:
    """Checks prefix hits over twenty turns, each of a question, a call, its result and an answer."""
    tools = [openai.pydantic_function_tool(Weather)]
    messages: list[Any] = []
    earlier, shares = 0, []
    for turn in range(20):
        messages.append({"role": "user", "content": f"How is the weather in {['Oslo', 'Lima', 'Rome'][turn % 3]}?"})
        for choice, max_tokens in [("required", 200), ("auto", 12)]:
            settings: dict[str, Any] = {"tool_choice": choice, "max_tokens": max_tokens, "parallel_tool_calls": False}
            reply = client.chat.completions.create(model=MODEL, messages=messages, tools=tools, seed=turn, **settings)
            if earlier:
                shares.append(reply.usage.prompt_tokens_details.cached_tokens / earlier)
            earlier, message = reply.usage.total_tokens, reply.choices[0].message
            assert message.tool_calls or choice == "auto"
            messages.append(message)
            for call in message.tool_calls or []:
                messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps({"degrees": turn})})
    print(f"of the earlier turns, {min(shares):.1%} or more came from the cache, and {shares[-1]:.1%} at the end")
    assert min(shares) >= 0.9, shares


def main() -> None:
    binary, *flags = arguments(__doc__)
    with serve(binary, MODEL, "--api-key", "key", *flags) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0)
        run_checks(client, check_models, check_chat, check_scoring, check_same_bits, check_errors)
        run_checks(client, check_allowed_tools)
        run_checks(client, check_structured_output, check_streamed_calls, check_responses, check_conversation_is_cached)


if __name__ == "__main__":
    main()
