"""Tests that the checks of single images tell faults from scenes that resemble them."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from scipy.ndimage import uniform_filter1d

import sqlcbir
from tests.support.synthetic_images import encode_to_bytes, make_shapes_image, make_textured_image

SIZE = 900, 600


def make_scenes():
    """Return JPEG files by name. Only those whose names start with "blurry" are out of focus."""
    photo = ImageOps.autocontrast(Image.blend(make_textured_image(1, SIZE), make_shapes_image(1, SIZE), 0.5), 1)
    defocused = photo.filter(ImageFilter.GaussianBlur(7))
    shallow, product, night, horizon = (
        defocused.copy(),
        *(Image.new("RGB", SIZE, color) for color in ("white", "#001", "#8ad")),
    )
    shallow.paste(photo.crop((300, 150, 600, 450)), (300, 150))
    product.paste(photo.resize((150, 100)), (400, 250))
    for x, y in np.random.default_rng(0).random((150, 2)) * SIZE:
        ImageDraw.Draw(night).circle((x, y), 1.5, "white")
    horizon.paste("#246", (0, 300, *SIZE))
    scenes = {
        "blurry defocus": defocused,
        "blurry motion": Image.fromarray(uniform_filter1d(np.asarray(photo), 35, axis=1)),
        "sharp": photo,
        "fog": photo.point(lambda level: 150 + level // 3),
        "shallow depth of field": shallow,
        "product": product,
        "night sky": night,
        "horizon": horizon,
        "small": photo.resize((48, 32)),
    }
    return {name: encode_to_bytes(image, "JPEG", quality=90) for name, image in scenes.items()}


@pytest.mark.parametrize("from_thumbnails", [False, True])
def test_only_defocus_and_motion_are_blurry_and_backdrop_is_not_overexposed(connect, from_thumbnails):
    collection = sqlcbir.Collection(connection := connect())
    collection.add(make_scenes(), lookup=False)
    if from_thumbnails:
        connection.execute("DELETE FROM cbir_quality")
    assert {finding.path for finding in collection.audit("blurry")} == {"blurry defocus", "blurry motion"}
    assert collection.audit(["overexposed", "low_information"]) == []


def test_sharp_photo_outranks_its_blurred_shots(dataset_directory, connect):
    collection = sqlcbir.Collection(connection := connect())
    collection.add(
        {f"{path.parent.name}/{path.name}": path for path in dataset_directory.glob("blur/*/*")}, lookup=False
    )
    sharpest_by_scene = connection.execute("""
        SELECT path, max(sharpness) FROM cbir_images JOIN cbir_quality ON image_id = id
        GROUP BY CAST(substr(path, instr(path, '/') + 1) AS INTEGER)
    """).fetchall()
    assert [path.partition("/")[0] for path, _ in sharpest_by_scene] == ["sharp"] * 11
    blurry_paths = [finding.path for finding in collection.audit("blurry")]
    assert len(blurry_paths) >= 0.7 * 22
    assert not any(path.startswith("sharp") for path in blurry_paths)
