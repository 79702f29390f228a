#!/usr/bin/env python3
"""Reads the report of `flowrig plan` in the `chromium` on the path, at the sizes of a desktop and a phone.

check_plan_report.py FLOWRIG_BINARY
"""

import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from playwright.sync_api import Page, expect, sync_playwright

from serving import arguments, run_checks

# This is Llama 3 70B, which needs several GPUs for one replica.
CONFIG = {
    "model_type": "llama",
    "hidden_size": 8192,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "vocab_size": 128256,
}
FLAGS = "--gpu H100,H200 --input-len 1000 --output-len 20 --rate 20 --num-prompts 100 --ttft-ms 1000 --tpot-ms 60"
SCREENS = [(1280, 800), (390, 844)]
MIN_LABEL_PIXELS = 11


@dataclass
class Report:
    page: Page
    plan: dict[str, Any]


def check_first_screen(report: Report) -> None:
    """The answer needs no scrolling, and agrees with the JSON."""
    groups = report.plan["groups"]
    gpus = sum(group["replicas"] * group["tensor_parallel_size"] * group["pipeline_parallel_size"] for group in groups)
    assert gpus > sum(group["replicas"] for group in groups), groups
    verdict = "could miss the target" if report.plan["risk"]["misses_with_median_error"] else "The target holds"
    for words in [f"Rent {gpus} {groups[0]['gpu']} GPUs", "20.0 requests a second", verdict]:
        expect(report.page.get_by_text(words)).to_be_in_viewport(ratio=1)


def check_nothing_is_cut_off(report: Report) -> None:
    expect(report.page.locator(".ranking tbody tr")).to_have_count(1 + len(report.plan["runners_up"]))
    too_wide = report.page.locator("html, dd, pre, .scroll:has(.ranking)").evaluate_all(
        "all => all.filter(one => one.scrollWidth > one.clientWidth).map(one => one.outerHTML.slice(0, 80))"
    )
    assert not too_wide, too_wide


def check_charts_are_readable(report: Report) -> None:
    expect(report.page.locator("svg .ring")).to_have_count(2)
    sizes = report.page.locator("svg text").evaluate_all(
        "all => all.map(text => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a)"
    )
    assert min(sizes) >= MIN_LABEL_PIXELS, sizes


def main() -> None:
    chromium = shutil.which("chromium") or sys.exit("chromium is not on the path")
    binary = arguments(__doc__)[0]
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        path = Path(folder, "plan.html")
        command = [binary, "plan", folder, *FLAGS.split(), "--json", "--report", str(path)]
        plan = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        urls: list[str] = []
        page.on("request", lambda request: urls.append(request.url))
        page.goto(path.as_uri())
        for width, height in SCREENS:
            page.set_viewport_size({"width": width, "height": height})
            run_checks(Report(page, plan), check_first_screen, check_nothing_is_cut_off, check_charts_are_readable)
        assert urls == [path.as_uri()], urls


if __name__ == "__main__":
    main()
