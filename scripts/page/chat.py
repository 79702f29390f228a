"""Checks that the model gets what is on the screen, with which settings, and what the page says when it cannot."""

import re

from playwright.sync_api import Page, Route, expect

from page.actions import CHAT_ROUTE, ask, change_next_request, dictate_next_reply, look, new_chat, send
from serving import MODEL


def check_key(page: Page) -> None:
    field = page.get_by_label("API key")
    expect(field).to_be_visible()
    expect(field).to_have_accessible_description("")
    for key in ["wrong", "ключ"]:
        field.fill(key)
        page.get_by_role("button", name="Use key").click()
        expect(field).to_have_accessible_description("This key is wrong.")
    look(page, "key")
    field.fill("key")
    page.get_by_role("button", name="Use key").click()
    expect(page.locator("#model")).to_contain_text(MODEL)
    expect(page.locator("#login")).to_be_hidden()


def check_chat(page: Page) -> None:
    new_chat(page, max_tokens="12")
    page.get_by_label("Temperature").fill("0")
    assert ask(page, "What is the capital of France?")["temperature"] == 0
    expect(page.locator(".assistant")).to_contain_text(re.compile("Paris.*tokens/s", re.DOTALL))


def check_default_sampling(page: Page) -> None:
    expect(page.get_by_label("Temperature")).to_have_attribute("placeholder", "0.6")
    new_chat(page, max_tokens="1")
    body = ask(page, "Hi")
    assert (body["temperature"], body["top_p"], body["top_k"]) == (0.6, 0.9, 20), body


def sent_texts(page: Page, text: str) -> list[str]:
    """Sends a message, and returns the texts that the model gets, after checking them against the screen."""
    shown = page.locator(".user, .assistant .text").all_text_contents()
    dictate_next_reply(page, "Yes")
    texts = [message["content"] for message in ask(page, text)["messages"]]
    assert texts == [*shown, text], (texts, shown)
    return texts


def check_stop_before_the_first_token(page: Page) -> None:
    new_chat(page)
    unanswered: list[Route] = []
    page.route(CHAT_ROUTE, lambda route: unanswered.append(route))
    send(page, "One")
    while not unanswered:
        page.wait_for_timeout(10)
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_label("Message")).to_have_value("One")
    unanswered[0].abort()
    page.unroute(CHAT_ROUTE)
    assert sent_texts(page, "Two") == ["Two"]


def check_dead_server(page: Page) -> None:
    new_chat(page)
    dictate_next_reply(page, "Half a", ending="")
    ask(page, "One")
    expect(page.locator(".assistant .error")).to_contain_text("connection closed")
    expect(page.get_by_label("Message")).to_have_value("")
    page.route(CHAT_ROUTE, lambda route: route.abort(), times=1)
    ask(page, "Two")
    expect(page.locator("#notice")).to_have_text("The connection to the server failed.")
    expect(page.get_by_label("Message")).to_have_value("Two")
    assert sent_texts(page, "Two") == ["One", "Half a", "Two"]


def check_full_context(page: Page) -> None:
    notice = page.locator("#notice")
    advice = "This chat has filled the model's context. Start a new chat."
    new_chat(page)
    change_next_request(page, ignore_eos=True, logit_bias={"70": 100})
    ask(page, "Hi")
    expect(notice).to_have_text(advice)
    ask(page, "More")
    expect(notice).to_have_text(advice)
    expect(page.locator(".user")).to_have_text(["Hi"])
    look(page, "full")
    # A new chat is no remedy for a first message that does not fit.
    new_chat(page, max_tokens="99999")
    expect(page.get_by_label("Message")).to_have_value("More")
    ask(page, "More")
    expect(notice).to_contain_text("lower max_tokens")
