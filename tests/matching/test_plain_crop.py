"""The shortcuts of `duplicates`: the early acceptance of a plain crop, and the early rejection of another tone."""

import io

import numpy as np
import pytest
from PIL import Image

from sqlcbir.descriptors.fingerprint import extract_fingerprint
from sqlcbir.imaging.color.cicp import ADOBE_RGB, DISPLAY_P3
from sqlcbir.imaging.color.icc import convert_to_srgb
from sqlcbir.matching import partial_match
from sqlcbir.matching.fingerprint import have_similar_tones
from sqlcbir.matching.partial_match import classify_partial_match
from tests.support.synthetic_images import encode_to_bytes, make_shapes_image, make_textured_image

SCENE = make_textured_image(1, (400, 300)).convert("L")


def make_arguments(first_box, second_box, second_scene=SCENE):
    """Return the arguments for two crops. The homography is off by a pixel, as one from keypoints is."""
    first_to_scene, second_to_scene = (
        np.array([[right - left, 0, left], [0, bottom - top, top], [0, 0, 1]])
        for left, top, right, bottom in (first_box, second_box)
    )
    homography = np.linalg.solve(second_to_scene, first_to_scene) + np.array([[0, 0, 0.004], [0, 0, -0.003], [0, 0, 0]])
    second = second_scene.crop(second_box).point(lambda level: 20 + 0.8 * level)
    return SCENE.crop(first_box), Image.open(io.BytesIO(encode_to_bytes(second, "JPEG", quality=85))), homography, 20


@pytest.mark.parametrize("box", [(40, 30, 220, 170), (60, 20, 320, 200)], ids=["inside", "overlapping"])
def test_plain_crop_has_the_result_of_the_full_classification(monkeypatch, box):
    arguments = make_arguments((0, 0, 280, 210), box)
    expected = classify_partial_match(*arguments)
    monkeypatch.setattr(partial_match, "align_images", None)  # Only the early acceptance can give a result.
    result = classify_partial_match(*arguments, accepts_early=True)
    assert (result.kind, result.orientation) == (expected.kind, expected.orientation) == ("edit", 0)
    assert result.score == pytest.approx(expected.score, abs=0.015)
    assert result.coverage == pytest.approx(expected.coverage, abs=0.02)


@pytest.mark.parametrize("box", [(30, 10, 270, 190), (140, 80, 380, 290)], ids=["pan", "small overlap"])
def test_two_frames_of_one_scene_are_shots(box):
    assert classify_partial_match(*make_arguments((0, 0, 240, 180), box), accepts_early=True).kind == "shot"


def test_crop_with_a_small_moved_object_is_not_accepted_early(monkeypatch):
    second_scene = SCENE.copy()
    second_scene.paste(SCENE.crop((100, 80, 116, 96)), (103, 80))
    monkeypatch.setattr(partial_match, "measure_local_correlation", lambda _: None)
    arguments = make_arguments((0, 0, 280, 210), (40, 30, 220, 170), second_scene)
    assert classify_partial_match(*arguments, accepts_early=True) is None


@pytest.mark.parametrize("profile", [ADOBE_RGB, DISPLAY_P3], ids=["Adobe RGB", "Display P3"])
def test_dropped_profile_keeps_the_tones_similar(profile):
    for seed in range(30):
        image = make_shapes_image(seed)
        converted = convert_to_srgb(image, {"nclx_profile": profile})
        assert have_similar_tones(*(extract_fingerprint(np.array(each)) for each in (image, converted))), seed


def test_brightened_image_has_other_tones():
    pixels = np.array(make_textured_image(1, (160, 120))) // 2
    assert not have_similar_tones(extract_fingerprint(pixels), extract_fingerprint(pixels + 15))
