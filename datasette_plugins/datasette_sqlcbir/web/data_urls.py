"""Encodes images as data URLs, for embedding in HTML or JSON."""

import base64
import io
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image


def make_data_url(image_bytes: bytes, image_format: str) -> str:
    """Return a base64 data URL of `image_bytes`, whose media type is `image/<image_format>`."""
    return f"data:image/{image_format};base64,{base64.b64encode(image_bytes).decode()}"


def encode_image_data_url(image: Image, image_format: str) -> str:
    """Encode `image` in `image_format` ("jpeg" or "png"), and return it as a data URL."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=88)
    return make_data_url(buffer.getvalue(), image_format)
