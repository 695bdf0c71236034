"""End-to-end tests that similarity scores do not depend on how an image is encoded."""

import math
import sqlite3
from contextlib import closing

import pytest
from PIL import Image

import sqlcbir
from tests.support.encoded_images import (
    LOSSY_OPTIONS,
    build_exif_block,
    encode_image,
    make_scene,
    to_stored_orientation,
)


@pytest.fixture(scope="module")
def score():
    with closing(sqlite3.connect(":memory:")) as connection:
        sqlcbir.register(connection)

        def compute_score(first, second, function="cbir_sim"):
            sql = f"SELECT {function}(cbir_features(?), cbir_features(?))"
            return connection.execute(sql, (first, second)).fetchone()[0]

        yield compute_score


@pytest.mark.parametrize("orientation", [1, 2, 6, 7])
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_score_is_invariant_to_format_and_orientation(score, image_format, orientation):
    copy = encode_image(
        to_stored_orientation(orientation, make_scene()),
        image_format,
        exif=build_exif_block(orientation),
        **LOSSY_OPTIONS.get(image_format, {}),
    )
    assert score(encode_image(make_scene()), copy) > 0.95


@pytest.mark.parametrize("function", ["cbir_sim", "cbir_cluster_sim", "cbir_centroid_distance"])
@pytest.mark.parametrize(("mode", "size"), [("RGB", (1, 1)), ("L", (1, 900)), ("1", (900, 1)), ("RGBA", (300, 200))])
def test_blank_image_has_finite_scores(score, function, mode, size):
    blank = encode_image(Image.new(mode, size))
    assert math.isfinite(score(blank, blank, function))
    assert math.isfinite(score(blank, encode_image(make_scene()), function))
