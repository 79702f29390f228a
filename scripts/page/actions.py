"""What the checks do on the page, and the replies that they give in the server's place."""

import json
import os
from pathlib import Path
from typing import Any

from playwright.sync_api import Page, expect

CHAT_ROUTE = "**/v1/chat/completions"


def send(page: Page, text: str) -> None:
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def ask(page: Page, text: str) -> dict[str, Any]:
    """Sends a message, waits for the end of its reply, and returns the request's body."""
    with page.expect_request(CHAT_ROUTE) as request:
        send(page, text)
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    return dict(request.value.post_data_json or {})


def new_chat(page: Page, max_tokens: str = "") -> None:
    page.get_by_role("button", name="New chat").click()
    page.get_by_label("Max tokens").fill(max_tokens)


def change_next_request(page: Page, **fields: Any) -> None:
    page.route(
        CHAT_ROUTE, lambda route: route.continue_(post_data=(route.request.post_data_json or {}) | fields), times=1
    )


def dictate_next_reply(page: Page, text: str, ending: str = "data: [DONE]\n\n") -> None:
    event = json.dumps({"choices": [{"delta": {"content": text}}]})
    page.route(CHAT_ROUTE, lambda route: route.fulfill(body=f"data: {event}\n\n{ending}"), times=1)


def look(page: Page, name: str) -> None:
    """Checks that nothing sticks out to the side, and saves a picture if SCREENSHOTS names a folder."""
    for part in ["html", "#messages"]:
        assert page.locator(part).evaluate("(part) => part.scrollWidth <= part.clientWidth"), f"{name}: {part}"
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{name}-{page.evaluate('innerWidth')}.png", full_page=True)
