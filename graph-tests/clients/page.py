"""Uses the chat page in the Chromium on the path, or in its headless shell.

`serve::clients` of the integration tests starts three servers, with tiny models, and runs this.
"""

import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, Page, Route, expect, sync_playwright

PATIENCE_S = 30
PICTURE = Path(__file__).parent.parent / "golden/vision/first.png"
PASTE = """(prompt, bytes) => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
    prompt.dispatchEvent(new ClipboardEvent("paste", { clipboardData, cancelable: true }));
}"""


@contextmanager
def visit(browser: Browser, url: str) -> Iterator[Page]:
    """Fails if a script throws, or if the page tries to reach another site."""
    page, faults = browser.new_page(), []

    def refuse(route: Route) -> None:
        faults.append(route.request.url)
        route.abort()

    page.route(lambda asked: not asked.startswith(f"{url}/"), refuse)
    page.on("pageerror", lambda error: faults.append(error.message))
    # What the page's own policy blocks never becomes a request.
    page.on("console", lambda line: faults.extend(re.findall(".*Security Policy.*", line.text)))
    page.goto(url)
    yield page
    assert not faults, faults


def ask(page: Page) -> None:
    page.fill("#prompt", "<i>q</i>")
    page.press("#prompt", "Enter")


def check_answer(page: Page) -> None:
    ask(page)
    expect(page.locator(".error")).to_contain_text("key")
    page.click("#clear")
    page.fill("#key", "key")
    ask(page)
    expect(page.locator("#model")).to_have_text("model")
    expect(page.locator("#attach")).to_be_hidden()
    expect(page.locator("small")).to_have_text(re.compile(r"^7 tokens, \d+\.\d tokens/s$"))
    expect(page.locator(".user")).to_have_text("<i>q</i>")
    for selector, text in [
        ("h1", "Title"),
        ("strong", "bold"),
        ("code", "code"),
        ("ol > li ul", "inner"),
        ("ol > li:nth-child(2)", "two"),
        ("pre", "<b>"),
        ("td:last-child", "2"),
        ("a", "picture"),
    ]:
        expect(page.locator(f".content {selector}")).to_have_text(text)
    expect(page.locator(".content")).to_contain_text("<img src=x> <script>")
    expect(page.locator("main :is(img, script, b, i)")).to_have_count(0)
    expect(page).to_have_title("vkgraph")
    expect(page.get_by_text("Hmm.")).to_be_hidden()
    page.click("summary")
    expect(page.get_by_text("Hmm.")).to_be_visible()

    with page.expect_request("**/chat/completions") as second:
        ask(page)
    messages = (second.value.post_data_json or {})["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant", "user"]
    assert messages[1]["reasoning_content"] == "Hmm."
    expect(page.locator("small")).to_have_count(2)


def check_streaming_and_stop(page: Page) -> None:
    ask(page)
    content = page.locator(".content")
    expect(content).to_contain_text("la")
    expect(content).not_to_have_text(content.inner_text())
    expect(page.locator("#send")).to_be_hidden()
    page.click("#stop")
    expect(page.locator("small")).to_have_text("Stopped")
    expect(content).to_contain_text("la")
    deadline = time.monotonic() + PATIENCE_S
    while "requests_cancelled_total 1" not in page.request.get(f"{page.url}metrics").text():
        assert time.monotonic() < deadline, "the server was not stopped"
    page.click("#clear")
    expect(page.locator("article")).to_have_count(0)


def check_images(page: Page) -> None:
    attached = page.locator("#attached img")
    page.locator("#prompt").evaluate(PASTE, list(b"no image"))
    expect(attached).to_have_count(1)
    ask(page)
    expect(page.locator(".error")).to_contain_text("is no PNG")
    page.click("#attached button")
    expect(attached).to_have_count(0)
    page.click("#clear")

    with page.expect_file_chooser() as chooser:
        page.click("#attach")
    chooser.value.set_files(PICTURE)
    page.locator("#prompt").evaluate(PASTE, list(PICTURE.read_bytes()))
    expect(attached).to_have_count(2)
    with page.expect_response("**/chat/completions") as answer:
        ask(page)
    assert answer.value.ok
    (question,) = (answer.value.request.post_data_json or {})["messages"]
    assert [part["type"] for part in question["content"]] == ["image_url", "image_url", "text"]
    expect(page.locator(".user img").last).to_have_js_property("naturalWidth", 53)
    expect(page.locator("#send")).to_be_visible()
    expect(page.locator("#attached img, .error")).to_have_count(0)


def main(scripted: str, endless: str, seeing: str) -> None:
    expect.set_options(timeout=PATIENCE_S * 1000)
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    assert program, "there is no Chromium on the path"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        with visit(browser, scripted) as page:
            check_answer(page)
        with visit(browser, endless) as page:
            check_streaming_and_stop(page)
        with visit(browser, seeing) as page:
            check_images(page)


if __name__ == "__main__":
    main(*sys.argv[1:])
