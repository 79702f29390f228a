"""Checks the pictures that are attached to messages."""

import base64
import json
from pathlib import Path

from playwright.sync_api import Page, expect

from page.actions import ask, send
from serving import MODEL

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
PICTURES = {case["name"]: case["file"] for case in json.loads((FIXTURES / "media" / "decoding.json").read_text())}
DELIVER = """(target, [action, name, type, data]) => {
    const files = new DataTransfer();
    files.items.add(new File([Uint8Array.from(atob(data), (byte) => byte.charCodeAt())], name, { type }));
    const options = { bubbles: true, cancelable: true, clipboardData: files, dataTransfer: files };
    target.dispatchEvent(new (action === "paste" ? ClipboardEvent : DragEvent)(action, options));
}"""


def deliver(page: Page, action: str, name: str, kind: str) -> None:
    """Pastes or drops a file."""
    page.get_by_label("Message").evaluate(DELIVER, [action, name, kind, PICTURES.get(name, "")])


def choose(page: Page, name: str, data: bytes) -> None:
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add image").click()
    chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": data})
    expect(page.locator("#attachments").get_by_alt_text(name)).to_be_visible()


def check_model_without_pictures(page: Page) -> None:
    page.get_by_role("button", name="Add image").click()
    expect(page.locator("#notice")).to_have_text(f"{MODEL} does not take images.")
    deliver(page, "drop", "RGB.png", "image/png")
    expect(page.locator("#attachments img")).to_have_count(0)


def check_attaching(page: Page) -> None:
    expect(page.locator("#model")).to_contain_text("tokens of context")
    choose(page, "RGB.png", base64.b64decode(PICTURES["RGB.png"]))
    deliver(page, "paste", "turned.jpg", "image/jpeg")
    expect(page.locator("#attachments img")).to_have_count(2)
    deliver(page, "drop", "lossy.webp", "image/webp")
    expect(page.locator("#attachments img").last).to_have_js_property("naturalWidth", 21)
    deliver(page, "drop", "notes.txt", "text/plain")
    expect(page.locator("#notice")).to_contain_text("notes.txt is not a PNG")
    page.get_by_role("button", name="Remove turned.jpg").click()


def check_pictures_are_sent(page: Page) -> None:
    page.get_by_label("Max tokens").fill("4")
    *images, text = ask(page, "Hi")["messages"][0]["content"]
    assert [image["image_url"]["url"].split(",")[1] for image in images] == [
        PICTURES["RGB.png"],
        PICTURES["lossy.webp"],
    ]
    assert text["text"] == "Hi"
    expect(page.locator(".assistant small")).to_contain_text("first after")
    expect(page.locator(".user img")).to_have_count(2)
    expect(page.locator("#attachments img")).to_have_count(0)


def check_damaged_picture(page: Page) -> None:
    choose(page, "cut.png", base64.b64decode(PICTURES["RGB.png"])[:100])
    send(page, "Hi")
    expect(page.locator("#notice")).to_contain_text("damaged or truncated")
    expect(page.get_by_role("button", name="Remove cut.png")).to_be_visible()
