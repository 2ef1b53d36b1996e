"""Actions and assertions on the page of `metacloak serve`, shared by the Chromium tests."""

import os
from pathlib import Path

PHONE_SIZE = {"width": 390, "height": 844}
_DROP_FILES_SCRIPT = """(element, files) => {
    const dataTransfer = new DataTransfer();
    for (const [name, content] of files) {
        dataTransfer.items.add(new File([new Uint8Array(content)], name));
    }
    element.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""
_LIST_CLIPPED_SCRIPT = """elements => elements.filter(element => {
    const box = element.getBoundingClientRect();
    for (let parent = element.parentElement; parent; parent = parent.parentElement) {
        const bounds = parent.getBoundingClientRect();
        const clips = getComputedStyle(parent).overflow !== "visible";
        if (clips && (box.right > bounds.right + 1 || box.bottom > bounds.bottom + 1)) return true;
    }
    return box.right > innerWidth;
}).map(element => element.textContent)"""


def click_button(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def drop_files(page, contents_by_name, selector="body"):
    files = [[name, list(content)] for name, content in contents_by_name.items()]
    page.locator(selector).evaluate(_DROP_FILES_SCRIPT, files)


def download_link(page, scope, name):
    """Return the file name and the content behind the link `name` in `scope`."""
    with page.expect_download() as download:
        scope.get_by_role("link", name=name).click()
    return download.value.suggested_filename, download.value.path().read_bytes()


def assert_fits_phone(page, screenshot_name, selector=".button, button, select"):
    """Assert that at 390 px the page does not scroll sideways, and no `selector` is clipped.

    If METACLOAK_TEST_SCREENSHOTS names a directory, save the page there at both widths.
    """
    directory, desktop_size = os.environ.get("METACLOAK_TEST_SCREENSHOTS"), page.viewport_size
    if directory:
        page.screenshot(path=Path(directory, f"{screenshot_name}.png"), full_page=True)
    page.set_viewport_size(PHONE_SIZE)
    if directory:
        page.screenshot(path=Path(directory, f"{screenshot_name}-phone.png"), full_page=True)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_SIZE["width"]
    elements = page.locator(selector).filter(visible=True)
    assert elements.count() and elements.evaluate_all(_LIST_CLIPPED_SCRIPT) == []
    page.set_viewport_size(desktop_size)
