"""`resize_image` against Pillow's own resize."""

import numpy as np
import pytest
from PIL import Image

from sqlcbir.imaging.resampling import RESAMPLING_FILTERS, resize_image
from tests.support.synthetic_images import make_textured_image


def compute_difference(first, second):
    return np.asarray(first, int) - np.asarray(second)


@pytest.mark.parametrize("resample", RESAMPLING_FILTERS)
@pytest.mark.parametrize(
    ("image_size", "size", "box"),
    [
        ((401, 303), (157, 113), (0, 0, 401, 303)),
        ((401, 303), (523, 350), (10.25, 20.5, 400.5, 280)),
        ((200, 390), (110, 215), (0, 0, 200, 390)),
        ((200, 430), (110, 237), (0, 0, 200, 430)),
        ((401, 303), (1, 1), (0, 0, 401, 303)),
        ((30_000, 2), (997, 3), (0, 0, 30_000, 2)),
    ],
)
def test_resize_equals_pillow_within_rounding(resample, image_size, size, box):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*image_size[::-1], 3), np.uint8))
    difference = np.abs(compute_difference(resize_image(image, size, resample, box), image.resize(size, resample, box)))
    assert difference.max() <= 2
    assert np.count_nonzero(difference) <= 3 + 0.05 * difference.size


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("block_side", [2, 4])
def test_block_side_brings_a_reduced_image_closer_to_the_full_resize(mode, block_side):
    image, size = make_textured_image(1, (800, 640)).convert(mode), (100, 80)
    reduced, expected = image.reduce(block_side), image.resize(size, Image.Resampling.LANCZOS)
    plain, compensated = (
        compute_difference(resize_image(reduced, size, Image.Resampling.LANCZOS, (0, 0, *reduced.size), side), expected)
        for side in (1, block_side)
    )
    assert compensated.std() < plain.std()
