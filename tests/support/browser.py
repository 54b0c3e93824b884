"""The page in a real Chromium, which is driven by a mouse, a finger or the keyboard."""

import contextlib

from playwright.sync_api import sync_playwright

from tests.support.processes import program

DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 390, "height": 800}, "is_mobile": True, "has_touch": True, "device_scale_factor": 2}

# Returns each text whose contrast with what is behind it is under 4.5 to 1, by the formula of WCAG 2.
HARD_TO_READ = """() => {
  const paint = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
  const luminance = colours => {
    for (const colour of colours) Object.assign(paint, {fillStyle: colour}).fillRect(0, 0, 1, 1);
    const [r, g, b] = [...paint.getImageData(0, 0, 1, 1).data].map(c => c / 255)
      .map(c => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b;
  };
  const behind = one => (one ? [...behind(one.parentElement), getComputedStyle(one).backgroundColor] : []);
  const hasText = one => [...one.childNodes].some(node => node.nodeType === Node.TEXT_NODE && node.data.trim());
  return [...document.body.querySelectorAll("*")].filter(one => hasText(one) && one.checkVisibility()).filter(one => {
    const pair = [luminance(behind(one)), luminance([getComputedStyle(one).color])].map(value => value + 0.05);
    return Math.max(...pair) / Math.min(...pair) < 4.5;
  }).map(one => one.textContent);
}"""

# Returns the heights of the first plot's line, from 0 at the bottom to 1 at the top, at these shares of its width.
LINE_HEIGHTS = """shares => {
  const canvas = document.querySelector(".plot canvas"), whole = canvas.getBoundingClientRect();
  const area = document.querySelector(".plot .u-over").getBoundingClientRect(), scale = canvas.width / whole.width;
  return shares.map(share => {
    const x = (area.left - whole.left + share * area.width) * scale, top = (area.top - whole.top) * scale;
    const pixels = canvas.getContext("2d").getImageData(x, top - 1, 1, area.height * scale).data;
    const isBlue = at => pixels[at + 3] > 80 && pixels[at + 2] > 190 && pixels[at] < 90 && pixels[at + 1] < 150;
    const row = [...Array(pixels.length / 4).keys()].find(row => isBlue(4 * row));
    return row === undefined ? null : 1 - row / (area.height * scale);
  });
}"""

# From then on, `ticks` has the texts that were drawn on any canvas, by the canvas.
RECORD_TICKS = """
window.ticks = new Map();
const prototype = CanvasRenderingContext2D.prototype, {fillText, clearRect} = prototype;
prototype.clearRect = function (...place) { ticks.set(this, []); clearRect.apply(this, place); };
prototype.fillText = function (text, ...place) {
  ticks.get(this)?.push([this.textAlign, text]);
  fillText.call(this, text, ...place);
};
"""


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program("chromium")) as browser:
        yield browser


@contextlib.contextmanager
def opened(browser, path, device=DESKTOP, **options):
    """Yield the open page. It must have raised no error, and asked for nothing but itself."""
    with browser.new_context(offline=True, **device, **options) as context:
        page, errors, requests = context.new_page(), [], []
        page.set_default_timeout(0)  # Only the test's own time limit ends a wait.
        page.on("pageerror", errors.append)
        page.on("request", lambda request: requests.append(request.url))
        page.add_init_script(RECORD_TICKS)
        page.goto(path.as_uri())
        settle(page)
        yield page
    assert (errors, set(requests)) == ([], {path.as_uri()})


def settle(page):
    """Wait until the page has answered all that was done to it, and has been drawn."""
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(() => setTimeout(done))))")


def is_in_view(locator):
    box, screen = locator.bounding_box(), locator.page.viewport_size
    return box["y"] >= 0 and box["y"] + box["height"] <= screen["height"]


def place_in(locator, across, down):
    """Return the point at these shares of the element's width and height, after bringing it to mid-screen."""
    locator.evaluate("one => one.scrollIntoView({block: 'center'})")
    settle(locator.page)
    box = locator.bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def ticks_of(page):
    """Return the labels of each axis of each plot, as they were last drawn."""
    settle(page)
    drawn = page.evaluate("[...ticks.values()]")
    return [[text for side, text in texts if side == axis] for texts in drawn for axis in ("center", "right")]
