"""`has_damaged_scan` on files that libjpeg encoded, intact and damaged."""

import numpy as np
import pytest
from PIL import Image

from sqlcbir.imaging.codecs.jpeg import START_OF_SCAN, iter_segments
from sqlcbir.imaging.codecs.jpeg_integrity import has_damaged_scan
from tests.support.synthetic_images import encode_to_bytes, make_textured_image


def list_scan_ranges(content):
    return [(start, end) for marker, _, start, end in iter_segments(content, 2) if marker == START_OF_SCAN]


@pytest.mark.parametrize("seed", range(40))
def test_intact_file_is_not_damaged(seed):
    random = np.random.default_rng(seed)
    pixels = random.normal(128, random.choice([0, 4, 200]), (*random.integers(1, 90, 2), 3)).clip(0, 255)
    content = encode_to_bytes(
        Image.fromarray(pixels.astype(np.uint8)).convert(("L", "RGB", "RGB", "CMYK")[seed % 4]),
        "JPEG",
        quality=int(random.choice([5, 75, 100])),
        subsampling=int(random.integers(3)),
        progressive=bool(random.integers(2)),
        optimize=bool(random.integers(2)),
        restart_marker_blocks=int(random.choice([0, 0, 1, 5])),
    )
    assert not has_damaged_scan(content)


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 2}])
@pytest.mark.parametrize("progressive", [False, True])
def test_missing_or_extra_bytes_in_any_scan_are_damage(progressive, options):
    content = encode_to_bytes(
        make_textured_image(1, (203, 101)), "JPEG", quality=90, progressive=progressive, **options
    )
    for start, end in list_scan_ranges(content):
        assert has_damaged_scan(content[: (start + end) // 2] + content[end:])
        assert has_damaged_scan(content[:end] + b"\1\2\3" + content[end:])
        assert not has_damaged_scan(content[:end] + bytes(3) + content[end:])


@pytest.mark.parametrize("progressive", [False, True])
def test_random_scan_data_is_damage(progressive):
    content = encode_to_bytes(make_textured_image(1, (203, 101)), "JPEG", quality=90, progressive=progressive)
    random = np.random.default_rng(0)
    for start, end in list_scan_ranges(content):
        assert has_damaged_scan(content[:start] + random.integers(0, 255, 5000, np.uint8).tobytes() + content[end:])


def test_file_with_default_huffman_tables_is_checked_by_decoding():
    content = encode_to_bytes(make_textured_image(1, (203, 101)), "JPEG", quality=90)
    content = content[: content.index(b"\xff\xc4")] + content[content.index(b"\xff\xda") :]
    assert (has_damaged_scan(content), has_damaged_scan(content[:-200] + b"\xff\xd9")) == (False, True)
