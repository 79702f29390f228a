"""Checks the plots, and the header that follows the server."""

import itertools
import os
import re
import signal
import socket
from urllib.parse import urlsplit

from playwright.sync_api import Page, Route, expect

from page.actions import ask, change_next_request, look, new_chat, send
from serving import TINY_MODEL, launch, serve


def expect_legend(page: Page, title: str, pattern: str) -> None:
    expect(page.locator("figure", has_text=title)).to_contain_text(re.compile(pattern))


def check_long_prompt(page: Page) -> None:
    expect_legend(page, "Prompts", "computed 0")
    # The first word keeps an earlier run's prompt in the cache from serving this one.
    send(page, f"{page.evaluate('innerWidth')} " + "river " * 4000)
    expect_legend(page, "Prompts", "computed [1-9]")
    new_chat(page)
    expect_legend(page, "Queue", "running 0")
    expect(page.get_by_label("Message")).to_have_value("")


def check_plots_and_stop(page: Page) -> None:
    new_chat(page)
    change_next_request(page, ignore_eos=True)
    send(page, "Tell me a long story about a river.")
    expect(page.locator(".assistant .text")).not_to_be_empty()
    expect_legend(page, "Output", "output [1-9]")
    expect_legend(page, "between tokens", r"mean [\d.]+ m?s")
    expect_legend(page, "Queue", "running 1")
    expect_legend(page, "KV cache", r"held (0\.0*)?[1-9]")
    page.get_by_role("button", name="Stop").click()
    expect_legend(page, "Queue", "running 0")
    expect(page.locator(".assistant small")).to_have_text("Stopped")
    look(page, "plots")


def check_latency_axes(page: Page) -> None:
    """Each latency has its own axis and unit, and is the mean over a router's workers."""
    polls = itertools.count(1)
    seconds = {"time_to_first_token": [20.0, 40.0], "inter_token_latency": [0.01, 0.02]}

    def answer(route: Route) -> None:
        poll = next(polls)
        lines = [
            f'flowrig_router_{name}_seconds_{part}{{worker="{worker}"}} {poll * value}'
            for name, means in seconds.items()
            for worker, mean in enumerate(means)
            for part, value in [("sum", mean), ("count", 1)]
        ]
        route.fulfill(body="\n".join(lines))

    page.route("**/metrics", answer)
    page.reload()
    for title, mean, top in [("Time to first token", "30 s", "40 s"), ("Time between tokens", "15 ms", "20 ms")]:
        expect_legend(page, title, f"mean {mean}")
        expect(page.get_by_role("img", name=f"{title}, from 0 to {top}")).to_be_visible()
    page.unroute("**/metrics")


def check_drain_and_restart(page: Page, binary: str) -> None:
    status = page.get_by_role("status")
    flags = ["--kv-cache-memory-bytes", "1M"]
    with serve(binary, TINY_MODEL, *flags, "--served-model-name", "old") as server:
        page.goto(server.url)
        expect(status).to_have_text("Live")
        expect(page.locator("#model")).to_contain_text("old ·")
        address = urlsplit(server.url)
        # A request whose body never comes keeps the server draining.
        with socket.create_connection((address.hostname, address.port or 0)) as connection:
            head = f"POST /tokenize HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: 9\r\nExpect: 100-continue"
            connection.sendall(f"{head}\r\n\r\n".encode())
            assert b"100 Continue" in connection.recv(100)
            os.kill(server.pid, signal.SIGTERM)
            expect(status).to_have_text("The server is shutting down.")
            look(page, "drain")
        expect(status).to_have_text("The server does not answer.")
    flags += ["--served-model-name", "new", "--max-model-len", "64", "--override-generation-config", '{"top_k": 1}']
    with launch([binary, "serve", TINY_MODEL, "--port", str(address.port), *flags]):
        expect(status).to_have_text("Live")
        expect(page.locator("#model")).to_have_text("new · 64 tokens of context")
        body = ask(page, "Hi")
        assert not {"temperature", "top_p", "top_k"} & set(body), "the operator's settings win"
