"""Read a report in a real browser."""

from playwright.sync_api import sync_playwright

from tests.processes import program

_BEYOND = "[...document.querySelectorAll('td, img')].filter(e => e.getBoundingClientRect().right > innerWidth).length"
_BROKEN = """[...document.querySelectorAll('td')].filter(cell => {
    const range = document.createRange();
    range.selectNodeContents(cell);
    return /^[-\\d.]+$/.test(cell.textContent) && range.getClientRects().length > 1;
}).length"""


def assert_readable(report):
    """On a phone and on paper, no score lies outside the page or breaks across lines. Returns the report's command."""
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=program("chromium")).new_page()
        page.goto(report.as_uri())
        for media, width in (("screen", 390), ("print", 700)):
            page.emulate_media(media=media)
            page.set_viewport_size({"width": width, "height": 800})
            assert page.locator("td").count()
            assert (media, page.evaluate(_BEYOND), page.evaluate(_BROKEN)) == (media, 0, 0)
        return page.locator("pre").first.inner_text()
