#!/usr/bin/env python3
"""Serves a real model and uses it through the official `anthropic` client.

check_anthropic_client.py FLOWRIG_BINARY [FLAGS FOR `flowrig serve`]
"""

from typing import Any

import anthropic

from serving import MODEL, arguments, run_checks, serve

QUESTION: Any = [{"role": "user", "content": "What is the capital of France?"}]
SETTINGS: dict[str, Any] = {"model": MODEL, "max_tokens": 200, "extra_body": {"temperature": 0}}
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}


def check_text(client: anthropic.Anthropic) -> None:
    whole = client.messages.create(**SETTINGS, system="Be brief.", messages=QUESTION)
    type(whole).model_validate(whole.model_dump())
    text = whole.content[0].text
    assert "Paris" in text and whole.stop_reason == "end_turn", whole
    with client.messages.stream(**SETTINGS, system="Be brief.", messages=QUESTION) as stream:
        assert "".join(stream.text_stream) == text and stream.get_final_message().usage == whole.usage
    counted = client.messages.count_tokens(model=MODEL, system="Be brief.", messages=QUESTION)
    assert counted.input_tokens == whole.usage.input_tokens

    stopped = client.messages.create(**SETTINGS, system="Be brief.", messages=QUESTION, stop_sequences=["Paris"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Paris")


def check_tools(client: anthropic.Anthropic) -> None:
    tools: Any = [{"name": "weather", "description": "Gives the weather in a city.", "input_schema": CITY}]
    named: Any = {"type": "tool", "name": "weather"}
    whole = client.messages.create(**SETTINGS, messages=QUESTION, tools=tools, tool_choice=named)
    [call] = whole.content
    assert whole.stop_reason == "tool_use" and isinstance(call.input["city"], str), whole
    with client.messages.stream(**SETTINGS, messages=QUESTION, tools=tools, tool_choice=named) as stream:
        assert stream.get_final_message().content[0].model_dump()["input"] == call.input

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny", "cache_control": {"type": "ephemeral"}}
    messages: Any = [*QUESTION, {"role": "assistant", "content": whole.content}, {"role": "user", "content": [result]}]
    answer = client.messages.create(**SETTINGS, messages=messages, tools=tools)
    assert answer.content and answer.usage.cache_read_input_tokens >= whole.usage.input_tokens, answer


def check_what_an_agent_sends(client: anthropic.Anthropic) -> None:
    tools: Any = [
        {"type": "web_search_20250305", "name": "web_search"},
        {"name": "find", "description": "Finds a tool.", "input_schema": {"type": "object"}},
        {"name": "weather", "description": "Gives the weather in a city.", "input_schema": CITY, "defer_loading": True},
    ]
    reference = {"type": "tool_reference", "tool_name": "weather"}
    messages: Any = [
        *QUESTION,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "toolu_1", "name": "find", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": [reference]}]},
    ]
    reply = client.beta.messages.create(
        **SETTINGS,
        messages=messages,
        tools=tools,
        tool_choice={"type": "tool", "name": "weather"},
        thinking={"type": "adaptive"},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    assert reply.content[-1].name == "weather", reply


def check_errors(client: anthropic.Anthropic) -> None:
    cases: list[tuple[anthropic.Anthropic, dict[str, Any], str]] = [
        (client, {"max_tokens": 9000}, "invalid_request_error"),
        (client, {"model": "other"}, "not_found_error"),
        (client.with_options(api_key="wrong"), {}, "authentication_error"),
    ]
    for caller, changes, kind in cases:
        try:
            caller.messages.create(**SETTINGS | changes, messages=QUESTION)
        except anthropic.APIStatusError as error:
            assert error.response.json()["error"]["type"] == kind, error
        else:
            raise AssertionError(f"{changes} was accepted")


def main() -> None:
    binary, *flags = arguments(__doc__)
    with serve(binary, MODEL, "--api-key", "key", *flags) as server:
        client = anthropic.Anthropic(base_url=server.url, api_key="key", max_retries=0)
        run_checks(client, check_text, check_tools, check_what_an_agent_sends, check_errors)


if __name__ == "__main__":
    main()
