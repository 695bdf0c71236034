"""Extract images and links from the plugin's HTML responses."""

import html
import re


def parse_image_paths(response):
    """Return the display paths of the images in `response`, in page order."""
    assert response.status_code == 200, response.text
    return [html.unescape(alt) for alt in re.findall(r'/(?:thumbnail|large)/[^"]*" alt="([^"]*)"', response.text)]


def find_link_url(response, pattern):
    """Return the URL of the first link in `response` whose tag or text matches the regex `pattern`, or None."""
    anchors = (anchor for anchor in re.findall(r"<a .*?</a>", response.text, re.DOTALL) if re.search(pattern, anchor))
    return next((html.unescape(re.search(r'href="([^"#]*)', anchor)[1]) for anchor in anchors), None)
