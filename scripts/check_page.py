#!/usr/bin/env python3
"""Uses the page at / in the `chromium` on the path. With SCREENSHOT set, saves a picture there.

check_page.py FLOWRIG_BINARY
"""

import os
import re
import shutil
import sys

from playwright.sync_api import Page, Route, expect, sync_playwright

from serving import MODEL, arguments, run_checks, serve

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script> **a** &amp;'


def send(page: Page, text: str) -> None:
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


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


def main() -> None:
    chromium = shutil.which("chromium") or sys.exit("chromium is not on the path")
    expect.set_options(timeout=120_000)
    flags = ["--api-key", "key", "--kv-cache-memory-bytes", "200M"]
    with serve(arguments(__doc__)[0], MODEL, *flags) as server, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        urls: list[str] = []
        errors: list[object] = []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.url)
        run_checks(page, check_key, check_chat, check_output_stays_text, check_plots_and_stop, check_error)
        assert not errors and all(url.startswith(server.url) for url in urls), (errors, urls)


if __name__ == "__main__":
    main()
