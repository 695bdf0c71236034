import json

import numpy as np
import pytest
from PIL import Image

import sqlcbir
from sqlcbir.descriptors.channels import layout
from sqlcbir.descriptors.channels.extract import get_inverse_transform
from sqlcbir.descriptors.ops.luv import convert_to_luv
from sqlcbir.descriptors.serialization import blob
from sqlcbir.errors import OptionError
from tests.support.synthetic_images import encode_to_bytes

SKY, SAND, GRASS = "#7db4e6", "#d9bc8c", "#35702f"


def make_two_band_image(top, bottom, noise_std=0):
    image = Image.new("RGBA", (96, 64))
    for color, box in (top, (0, 0, 96, 32)), (bottom, (0, 32, 96, 64)):
        image.paste(color or (0, 0, 0, 0), box)
    noise = np.random.default_rng(0).normal(0, noise_std, (64, 96, 1)) * (1, 1, 1, 0)
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


@pytest.fixture
def connection(connect):
    connection = connect()
    scenes = {"beach": (SKY, SAND), "meadow": (SKY, GRASS), "upside down": (SAND, SKY), "studio": ("white", SAND)}
    sqlcbir.Collection(connection).add(
        {name: make_two_band_image(*colors, noise_std=20) for name, colors in scenes.items()}
    )
    return connection


def search_sketch(connection, sketch):
    return {match.path: match.score for match in sqlcbir.Collection(connection).search(sketch=sketch)}


def test_sketch_matches_color_layout_and_ignores_texture(connection):
    scores = search_sketch(connection, make_two_band_image(SKY, SAND))
    assert scores.pop("beach") > 0.9
    assert max(scores.values()) < 0.75


@pytest.mark.parametrize(
    ("color", "darker_shade", "tinted_gray"),
    [(SKY, "#4880b0", "#adb1b8"), (SAND, "#a08558", "#c2bfba"), ("#c4d8f0", "#8ca0b8", "#d4d6da")],
)
def test_pale_color_prefers_darker_shade_to_tinted_gray(connect, color, darker_shade, tinted_gray):
    connection = connect()
    sqlcbir.Collection(connection).add(
        {shade: make_two_band_image(shade, shade, noise_std=5) for shade in (darker_shade, tinted_gray)}
    )
    scores = search_sketch(connection, make_two_band_image(color, color))
    assert scores[darker_shade] > scores[tinted_gray]


def test_transparent_regions_have_little_weight(connection):
    scores = search_sketch(connection, make_two_band_image(SKY, None))
    assert min(scores["beach"], scores["meadow"]) > max(scores["studio"], scores["upside down"]) + 0.15


def test_sql_search_accepts_hex_encoded_sketch(connection):
    sql = "SELECT cbir_search_json(NULL, 4, json_object('sketch', hex(?), 'explain', 1))"
    matches = json.loads(connection.execute(sql, (encode_to_bytes(make_two_band_image(SKY, SAND)),)).fetchall()[0][0])
    assert {match["path"]: match["channels"]["sketch"]["score"] for match in matches} == search_sketch(
        connection, make_two_band_image(SKY, SAND)
    )


def test_empty_sketch_raises_option_error(connection):
    with pytest.raises(OptionError, match="sketch is empty"):
        search_sketch(connection, make_two_band_image(None, None))


@pytest.mark.parametrize("color", [(125, 180, 230), (90, 80, 70), (40, 110, 50)])
def test_color_grid_decodes_from_channel_bytes(color):
    start, mean, factors = get_inverse_transform("color grid")
    channels = blob.stack_parts([sqlcbir.features(Image.new("RGB", (64, 64), color))], blob.CHANNELS_SLICE)[0]
    values = channels[start : start + 27].astype(int) - 128
    expected = layout.compress_chroma(convert_to_luv(np.array([[color]], np.uint8))).ravel()
    assert (mean + values * factors[np.abs(values).sum()]).reshape(9, 3) == pytest.approx(
        np.tile(expected, (9, 1)), abs=0.03
    )
