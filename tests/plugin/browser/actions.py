"""Playwright helpers that simulate user input."""

from urllib.parse import parse_qs, urlsplit


def get_url_parameter(page, name):
    return parse_qs(urlsplit(page.evaluate("location.href")).query).get(name, [None])[0]


def drag_mouse(page, element, start, end):
    """Drag the mouse from `start` to `end`, each (x, y) as fractions of the width and height of `element`."""
    box = element.bounding_box()
    (x1, y1), (x2, y2) = ((box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in (start, end))
    page.mouse.move(x1, y1)
    page.mouse.down()
    page.mouse.move(x2, y2, steps=4)
    page.mouse.up()


def upload_image(page, content):
    page.get_by_label("Search by photo").set_input_files({"name": "a.jpg", "mimeType": "image/jpeg", "buffer": content})


def submit_text(field, text):
    """Replace the contents of `field` by typing `text`, and press Enter."""
    field.press("ControlOrMeta+a")
    field.press_sequentially(text)
    field.press("Enter")


def drag_touch(page, element, start, end):
    """Drag by touch from `start` to `end`, each (x, y) as fractions of the width and height of `element`."""
    box, cdp_session = element.bounding_box(), page.context.new_cdp_session(page)
    for step in range(11):
        x, y = (origin + (destination - origin) * step / 10 for origin, destination in zip(start, end, strict=True))
        point = {"x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]}
        cdp_session.send(
            "Input.dispatchTouchEvent", {"type": "touchMove" if step else "touchStart", "touchPoints": [point]}
        )
    page.wait_for_timeout(150)  # Avoid a fling, which would consume the next tap.
    cdp_session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def press_tab_until_focused(page, target, max_presses=60):
    """Press Tab until `target` has the focus, at most `max_presses` times."""
    for _ in range(max_presses):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"{target} is more than {max_presses} Tabs away.")


def wait_for_results(page):
    """Wait until no request for results is in flight."""
    page.wait_for_function("document.getElementById('cbir-matches')?.ariaBusy === 'false'")
