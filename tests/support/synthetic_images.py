"""Seeded synthetic images for tests. They resemble photos enough to be ranked, and are never symmetric."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageDraw


def make_shapes_image(seed, size=(160, 120), palette=None):
    """Return shapes on a gradient, with noise. Images with the same `palette` seed have the same colours."""
    random = np.random.default_rng(seed)
    colors = np.random.default_rng(seed if palette is None else palette).integers(0, 256, (6, 3))
    width, height = size
    gradient = np.linspace(0, 1, height)[:, None, None] * np.ones((1, width, 1))
    image = Image.fromarray((colors[0] * gradient + colors[1] * (1 - gradient)).astype(np.uint8))
    draw = ImageDraw.Draw(image)
    for shape_index in range(8):
        x, y, w, h = random.random(4) * (width, height, width / 2, height / 2)
        draw_shape = draw.ellipse if shape_index % 2 else draw.rectangle
        draw_shape((x - w / 2, y - h / 2, x + w / 2, y + h / 2), tuple(colors[2 + shape_index % 4].tolist()))
    noise = random.normal(0, 1 + seed % 7, (height, width, 1))
    return Image.fromarray(np.clip(np.asarray(image) + noise, 0, 255).astype(np.uint8))


def make_textured_image(seed, size=(600, 400)):
    """Return multi-scale noise, which has enough keypoints for `lookup` to match a crop of it."""
    return _render_textured_image(seed, tuple(size)).copy()


@lru_cache(maxsize=64)
def _render_textured_image(seed, size):
    random, (width, height) = np.random.default_rng(seed), size
    pixels = np.full((height, width, 3), 125.0)
    for cell_size, noise_std in (128, 22), (48, 16), (20, 14), (8, 10), (3, 7), (2, 4), (1, 4):
        field = random.normal(0, noise_std, (height // cell_size + 2, width // cell_size + 2)).astype(np.float32)
        layer = np.asarray(Image.fromarray(field).resize(size, Image.Resampling.BICUBIC))
        pixels += layer[..., None] * (random.uniform(0.3, 1.5, 3) if cell_size > 20 else 1)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def encode_to_bytes(image, format="PNG", **options):
    """Return `image` encoded in `format`, with Pillow's save `options`."""
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()
