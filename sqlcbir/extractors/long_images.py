"""The functions of the `strips` and `tiles` extractors, which return no rows unless the image is long."""

import io

from PIL import Image

from sqlcbir.descriptors.keypoints.tiles import compute_strip_length, extract_tile_keypoints, is_long_image
from sqlcbir.extractors.image_input import ImageInput
from sqlcbir.extractors.registry import ExtractedRows
from sqlcbir.imaging.decode import decode_image

_STRIP_QUALITY = 80


def decode_strip(image: ImageInput) -> Image.Image | None:
    """Return the strip of `image`, or None if it is not a long image."""
    size = image.decoded.width, image.decoded.height
    if not is_long_image(*size):
        return None
    decoded = decode_image(image.source, preview_side=compute_strip_length(size), format_hint=image.format_hint)
    return decoded.preview.convert("L")


def extract_strip(image: ImageInput) -> ExtractedRows:
    """Return the row with the strip of `image` as a JPEG."""
    if (strip := decode_strip(image)) is None:
        return {}
    encoded = io.BytesIO()
    strip.save(encoded, "JPEG", quality=_STRIP_QUALITY)
    return {"cbir_strips": [(encoded.getvalue(),)]}


def detect_tile_keypoints(strip: Image.Image | None) -> ExtractedRows:
    """Return the row with the tiles blob of `strip`."""
    return {"cbir_tiles": [(extract_tile_keypoints(strip),)]} if strip else {}
