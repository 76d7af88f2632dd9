"""What a reader would notice of a page."""

from pathlib import Path

STORED = Path(__file__).parents[1] / "trace" / "version_1"
MARKUP = "</script><img src=x onerror=alert(1)><b>"
HEIGHT = 800

_SMALLEST_TEXT = """() => {
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  let smallest = Infinity;
  while (walker.nextNode()) {
    const element = walker.currentNode.parentElement;
    if (!walker.currentNode.data.trim() || !element.checkVisibility()) continue;
    const scale = element.getScreenCTM?.().a ?? 1;
    smallest = Math.min(smallest, scale * parseFloat(getComputedStyle(element).fontSize));
  }
  return smallest;
}"""


def at_each_width(page):
    """At each, the page must fit the window, with text that can be read."""
    for width in (400, 900, 1400):
        page.set_viewport_size({"width": width, "height": HEIGHT})
        page.reload()
        page.evaluate("scrollTo(0, 0)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(_SMALLEST_TEXT) >= 12
        yield width


def is_on_screen(locator):
    """To within a pixel, since a browser scrolls by whole ones."""
    box = locator.bounding_box()
    window = locator.page.viewport_size
    fits_across = -1 <= box["x"] <= window["width"] - box["width"] + 1
    return fits_across and -1 <= box["y"] <= window["height"] - box["height"] + 1


def coverage(page):
    return [" ".join(text.split()) for text in page.locator("#coverage li").all_inner_texts()]


def copied(page, scope):
    page.locator(f"{scope} button.copy").first.click()
    page.wait_for_selector("button.copy:text('Copied')")
    return page.evaluate("navigator.clipboard.readText()")
