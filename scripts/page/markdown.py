"""Checks that replies are rendered as Markdown, stay inert, and cannot stall the page."""

from pathlib import Path

from playwright.sync_api import Page, expect

from page.actions import ask, dictate_next_reply, look, new_chat

SOURCES = Path(__file__).resolve().parents[2] / "crates/serve/protocol/src/http/page"
# This renders texts apart from the chat, with `render` applied to each list of pieces.
RENDERER = "".join((SOURCES / f"{name}.js").read_text() for name in ["dom", "inline", "markdown"]) + (
    "const render = (pieces) => {"
    "  const view = new MarkdownView(element('div'));"
    "  for (const piece of pieces) view.append(piece);"
    "  return view.parent;"
    "};"
)
CODE = "def f(x):\n\n    return x * 2  # " + "**long** " * 20
DOCUMENT = f"""# Rivers
Some **bold**, *slanted* and `<code>` words, with [a link](https://example.com/a_(b)).

1. First
   - inner

2. Second
   ```sh
   ls
   ```
> Quoted

| River | km |
|---|--:|
| Nile | 6,650 |

---
```python
{CODE}
```
The end."""
HTML = '<img src=x onerror="document.title=1"><script>document.title=1</script> &amp;'
UNSAFE_LINKS = "[a](javascript:alert(1)) [b](JaVaScRiPt:x) [c](data:text/html,x) [d](/metrics) [e](//example.com)"
CASES = {
    "***a*** **b*c*d** ~~e~~": "<p><em><strong>a</strong></em> <strong>b<em>c</em>d</strong> <del>e</del></p>",
    "*a (**b**)*": "<p><em>a (<strong>b</strong>)</em></p>",
    "2 * 3 * 4, snake_case_name, \\*a\\*, [1], **open": "<p>2 * 3 * 4, snake_case_name, *a*, [1], **open</p>",
    "`` a`*b* `` `": "<p><code>a`*b*</code> `</p>",
    "3. a\n4. b\n- c": '<ol start="3"><li><p>a</p></li><li><p>b</p></li></ol><ul><li><p>c</p></li></ul>',
    "a|b\n-|-\n1|2|3": '<div class="table"><table><tr><th>a</th><th>b</th></tr>'
    "<tr><td>1</td><td>2|3</td></tr></table></div>",
}
# Each of these, repeated, takes some Markdown parsers quadratic time or all their stack.
COSTLY = ["[", "](", "[a](", "*a ", "*a_ ", "> ", "- ", " ", "` ``", "|", "-|", "|a\n", "http://.", "\n", "#"]


def check_markdown(page: Page) -> None:
    new_chat(page)
    dictate_next_reply(page, DOCUMENT)
    ask(page, "Show me")
    reply = page.locator(".assistant .text")
    texts = {"h2": "Rivers", "strong": "bold", "ol > li li": "inner", "li pre": "ls", "td.right": "6,650"}
    for selector, text in (texts | {"blockquote": "Quoted", "p code": "<code>", "a": "a link"}).items():
        expect(reply.locator(selector)).to_have_text(text)
    assert reply.locator("pre").last.text_content() == CODE
    look(page, "markdown")
    reply.get_by_role("button", name="Copy").last.click()
    expect(reply.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == CODE


def check_output_stays_inert(page: Page) -> None:
    text = f"{HTML} {UNSAFE_LINKS} ![f](https://example.com/f.png) https://example.com/g."
    dictate_next_reply(page, text)
    assert ask(page, HTML)["messages"][1]["content"] == DOCUMENT, "the model gets its own Markdown back"
    reply = page.locator(".assistant .text").last
    expect(reply).to_have_text(f"{HTML} {UNSAFE_LINKS} f https://example.com/g.")
    links = reply.locator("a").evaluate_all("(links) => links.map((link) => [link.href, link.rel])")
    assert links == [[f"https://example.com/{name}", "noopener noreferrer"] for name in ["f.png", "g"]], links
    assert page.title() == "flowrig" and page.locator("#messages img, #messages script").count() == 0


def check_renderer(page: Page) -> None:
    html_of = f"(pieces) => {{ {RENDERER} return render(pieces).innerHTML; }}"
    for text, expected in CASES.items():
        assert (html := page.evaluate(html_of, [text])) == expected, (text, html)
    assert page.evaluate(html_of, list(DOCUMENT)) == page.evaluate(html_of, [DOCUMENT]), "pieces add up to the whole"
    ending_of = f"(text) => {{ {RENDERER} return render([text]).textContent.slice(-3); }}"
    for piece in COSTLY:
        assert page.evaluate(ending_of, piece * 50_000 + "end") == "end", piece
