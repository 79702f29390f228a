#!/usr/bin/env python3
"""Uses the page at / in the `chromium` on the path, at desktop and phone size. SCREENSHOTS names a folder for pictures.

check_page.py FLOWRIG_BINARY
"""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, Page, ViewportSize, expect, sync_playwright

from page import chat, markdown, pictures, status
from serving import MODEL, TINY_MODEL, arguments, run_checks, serve

DESKTOP: ViewportSize = {"width": 1280, "height": 800}
PHONE: ViewportSize = {"width": 375, "height": 667}
TIMEOUT_MS = 120_000


@contextmanager
def watched_page(browser: Browser, size: ViewportSize) -> Iterator[Page]:
    """Yields a page, and then checks that its scripts have neither failed nor called another site."""
    permissions = ["clipboard-read", "clipboard-write"]
    page = browser.new_page(viewport=size, is_mobile=size == PHONE, locale="en-US", permissions=permissions)
    page.set_default_timeout(TIMEOUT_MS)
    urls: list[str] = []
    errors: list[object] = []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    assert not errors and all(url.startswith("http://127.0.0.1:") for url in urls), (errors, set(urls))
    page.close()


def main() -> None:
    chromium = shutil.which("chromium") or sys.exit("chromium is not on the path")
    expect.set_options(timeout=TIMEOUT_MS)
    binary = arguments(__doc__)[0]
    small_cache = ["--kv-cache-memory-bytes", "10M"]
    # Short steps let a long prompt be stopped soon.
    flags = ["--api-key", "key", "--kv-cache-memory-bytes", "200M", "--max-num-batched-tokens", "64"]
    with (
        serve(binary, MODEL, *flags) as server,
        serve(binary, TINY_MODEL, *small_cache, "--max-model-len", "64") as tiny_server,
        serve(binary, str(pictures.FIXTURES / "pictures" / "qwen3_vl"), *small_cache) as picture_server,
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=chromium)
        run_checks(browser.new_page(), markdown.check_renderer)
        for size in [DESKTOP, PHONE]:
            with watched_page(browser, size) as page:
                page.goto(server.url)
                run_checks(page, chat.check_key, status.check_long_prompt, chat.check_chat, status.check_plots_and_stop)
                run_checks(page, pictures.check_model_without_pictures)
                page.goto(tiny_server.url)
                run_checks(page, chat.check_default_sampling, chat.check_full_context)
                run_checks(page, chat.check_stop_before_the_first_token, chat.check_dead_server)
                run_checks(page, markdown.check_markdown, markdown.check_output_stays_inert, status.check_latency_axes)
                page.goto(picture_server.url)
                run_checks(page, pictures.check_attaching, pictures.check_pictures_are_sent)
                run_checks(page, pictures.check_damaged_picture)
                status.check_drain_and_restart(page, binary)


if __name__ == "__main__":
    main()
