#!/usr/bin/env python3
"""Uses the page at / in the `chromium` on the path. With SCREENSHOT set, saves a picture there.

check_page.py FLOWRIG_BINARY
"""

import base64
import json
import os
import re
import shutil
import sys
from pathlib import Path

from playwright.sync_api import Page, Route, expect, sync_playwright

from serving import MODEL, arguments, run_checks, serve

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script> **a** &amp;'
FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
PICTURES = {case["name"]: case["file"] for case in json.loads((FIXTURES / "media" / "decoding.json").read_text())}
DELIVER = """(target, [action, name, type, data]) => {
    const files = new DataTransfer();
    files.items.add(new File([Uint8Array.from(atob(data), (byte) => byte.charCodeAt())], name, { type }));
    const options = { bubbles: true, cancelable: true, clipboardData: files, dataTransfer: files };
    target.dispatchEvent(new (action === "paste" ? ClipboardEvent : DragEvent)(action, options));
}"""


def send(page: Page, text: str) -> None:
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def deliver(page: Page, action: str, name: str, kind: str) -> None:
    """Pastes or drops a file."""
    page.get_by_label("Message").evaluate(DELIVER, [action, name, kind, PICTURES.get(name, "")])


def choose(page: Page, name: str, data: bytes) -> None:
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add image").click()
    chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": data})
    expect(page.locator("#attachments").get_by_alt_text(name)).to_be_visible()


def check_key(page: Page) -> None:
    for key, words in [("wrong", "missing or wrong"), ("key", MODEL)]:
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Use key").click()
        expect(page.locator("#model")).to_contain_text(words)
    expect(page.locator("#login")).to_be_hidden()


def check_chat(page: Page) -> None:
    page.get_by_label("Temperature").fill("0")
    send(page, "What is the capital of France?")
    expect(page.locator(".assistant")).to_contain_text(re.compile("Paris.*tokens/s", re.DOTALL))


def check_output_stays_text(page: Page) -> None:
    def dictate(route: Route) -> None:
        body = route.request.post_data_json or {}
        assert len(body["messages"]) == 3, "the earlier turn is sent along"
        route.continue_(post_data=body | {"structured_outputs": {"choice": [MARKUP]}})

    page.route("**/v1/chat/completions", dictate, times=1)
    send(page, MARKUP)
    expect(page.locator(".assistant small").last).to_contain_text("tokens/s")
    expect(page.locator(".assistant .text").last).to_have_text(MARKUP)
    assert page.title() == "flowrig" and page.locator("#messages img, #messages script").count() == 0


def check_plots_and_stop(page: Page) -> None:
    def never_end(route: Route) -> None:
        route.continue_(post_data=(route.request.post_data_json or {}) | {"ignore_eos": True})

    page.route("**/v1/chat/completions", never_end, times=1)
    send(page, "Tell me a long story about a river.")
    for legend in ["output [1-9]", "between tokens [1-9]", "running 1", r"held (0\.0*)?[1-9]"]:
        expect(page.locator("#plots")).to_contain_text(re.compile(legend))
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#plots")).to_contain_text("running 0")
    if path := os.environ.get("SCREENSHOT"):
        page.screenshot(path=path)


def check_error(page: Page) -> None:
    page.get_by_role("button", name="New chat").click()
    page.get_by_label("Max tokens").fill("99999")
    send(page, "Hi")
    expect(page.locator(".assistant")).to_contain_text("maximum context length")
    expect(page.get_by_label("Message")).to_have_value("Hi")


def check_model_without_pictures(page: Page) -> None:
    page.get_by_role("button", name="Add image").click()
    expect(page.get_by_role("alert")).to_have_text(f"{MODEL} does not take images.")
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
    expect(page.get_by_role("alert")).to_contain_text("notes.txt is not a PNG")
    page.get_by_role("button", name="Remove turned.jpg").click()


def check_pictures_are_sent(page: Page) -> None:
    page.get_by_label("Max tokens").fill("4")
    with page.expect_request("**/v1/chat/completions") as request:
        send(page, "Hi")
    *images, text = (request.value.post_data_json or {})["messages"][0]["content"]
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
    expect(page.locator(".assistant").last).to_contain_text("damaged or truncated")
    expect(page.get_by_role("button", name="Remove cut.png")).to_be_visible()


def main() -> None:
    chromium = shutil.which("chromium") or sys.exit("chromium is not on the path")
    expect.set_options(timeout=120_000)
    flags = ["--api-key", "key", "--kv-cache-memory-bytes", "200M"]
    binary = arguments(__doc__)[0]
    with (
        serve(binary, MODEL, *flags) as server,
        serve(binary, str(FIXTURES / "pictures" / "qwen3_vl"), "--kv-cache-memory-bytes", "10M") as picture_server,
        sync_playwright() as playwright,
    ):
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        urls: list[str] = []
        errors: list[object] = []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.url)
        run_checks(page, check_key, check_chat, check_output_stays_text, check_plots_and_stop, check_error)
        run_checks(page, check_model_without_pictures)
        page.goto(picture_server.url)
        run_checks(page, check_attaching, check_pictures_are_sent, check_damaged_picture)
        assert not errors and all(url.startswith((server.url, picture_server.url)) for url in urls), (errors, urls)


if __name__ == "__main__":
    main()
