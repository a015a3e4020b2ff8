"""Uses the chat page in the `chromium` on the path.

`serve::clients` of the integration tests starts two servers, with scripted models, and runs this.
"""

import shutil
import sys

from playwright.sync_api import Page, expect, sync_playwright


def ask(page: Page) -> None:
    page.fill("#prompt", "<i>q</i>")
    page.press("#prompt", "Enter")


def check_answer(page: Page, url: str) -> None:
    requests: list[str] = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url)
    page.fill("#key", "key")
    ask(page)
    expect(page.locator("#model")).to_have_text("model")
    expect(page.locator("small")).to_contain_text("tokens/s")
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
    expect(page.get_by_text("Hmm.")).to_be_hidden()
    page.click("summary")
    expect(page.get_by_text("Hmm.")).to_be_visible()
    assert all(request.startswith(url) for request in requests), requests


def check_stop(page: Page, url: str) -> None:
    page.goto(url)
    ask(page)
    expect(page.locator(".content")).to_contain_text("la")
    page.click("#stop")
    expect(page.locator("small")).to_have_text("Stopped")
    page.click("#clear")
    expect(page.locator("article")).to_have_count(0)


def main(scripted: str, endless: str) -> None:
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        check_answer(browser.new_page(), scripted)
        check_stop(browser.new_page(), endless)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])
