"""Resized frames of a time-lapse, faint retouches and enlargements, none of which may be spare."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

from benchmarks.support.augmentations import scale_image
from sqlcbir.matching.pixels.excess_noise import estimate_excess_noise
from sqlcbir.matching.pixels.residuals import measure_residuals
from tests.dedup.test_pixel_evidence import decode_image, encode_jpeg, is_spare
from tests.support.synthetic_images import make_textured_image


def make_frames(count, sigma):
    scene, random = np.asarray(make_textured_image(1).filter(ImageFilter.GaussianBlur(2))), np.random.default_rng(0)
    noisy_frames = (scene + random.normal(0, sigma, (*scene.shape[:2], 1)) for _ in range(count))
    return [encode_jpeg(Image.fromarray(np.rint(frame).clip(0, 255).astype(np.uint8)), 95) for frame in noisy_frames]


def export_frame(content, scale, quality=85):
    return encode_jpeg(scale_image(decode_image(content), scale), quality)


@pytest.mark.parametrize("quality", [60, 90])
@pytest.mark.parametrize("sigma", [1, 2])
def test_excess_noise_interval_contains_the_added_noise(sigma, quality):
    random = np.random.default_rng(0)
    source = random.normal(128, 25, (600, 600))
    copy = decode_image(encode_jpeg(Image.fromarray(np.rint(random.normal(source, sigma)).astype(np.uint8)), quality))
    noise = estimate_excess_noise(np.asarray(copy), np.rint(source).astype(np.uint8), np.float32(copy.quantization[0]))
    assert noise.lower_bound < np.hypot(sigma, (2 / 12) ** 0.5) < 1.1 * noise.upper_bound < 1.6 * sigma


@pytest.mark.parametrize(("sigma", "scale", "quality"), [(1.5, 0.75, 75), (2, 0.5, 85), (3, 0.4, 92)])
def test_resized_frame_is_spare_only_beside_its_own_exposure(sigma, scale, quality):
    first, second = make_frames(2, sigma)
    export = export_frame(second, scale, quality)
    assert (is_spare(export, first), is_spare(export, second)) == (False, True)


def test_frame_with_weak_noise_is_not_spare_if_the_keeper_has_a_sibling(workspace):
    frames = make_frames(3, 0.7)
    assert is_spare(export_frame(frames[2], 0.4), frames[0])  # The pair alone shows no difference.
    for index, frame in enumerate(frames):
        workspace.save(f"lib/{index}-small.jpg", export_frame(frame, 0.4 + 0.02 * index))
    for index in 0, 1:
        workspace.save(f"lib/{index}.jpg", frames[index])
    workspace.ingest()
    keeper_name, _, _ = workspace.list_groups()[0][0]
    assert workspace.list_spares() == [keeper_name.replace(".", "-small.")]


def test_resized_frames_with_weak_noise_are_not_spare_if_they_are_siblings(workspace):
    keeper, *others = make_frames(4, 0.7)
    workspace.save("lib/0.jpg", keeper)
    for index, frame in enumerate(others, 1):
        workspace.save(f"lib/{index}.jpg", export_frame(frame, 0.4))
    workspace.ingest()
    assert (len(workspace.list_groups()[0]), workspace.list_spares()) == (4, [])


@pytest.mark.parametrize("seed", range(6))
def test_export_with_a_spot_of_two_pixels_is_not_spare(seed):
    original = encode_jpeg(make_textured_image(seed), 92)
    pixels, (y, x) = np.array(decode_image(original)), np.random.default_rng(seed).integers(50, 300, 2)
    spot = pixels[y : y + 2, x : x + 2]
    spot[:] = np.where(spot < 128, spot + 40, spot - 40)
    assert not is_spare(encode_jpeg(scale_image(Image.fromarray(pixels), 0.5), 85), original)


@pytest.mark.parametrize("scale", [1.3, 1.5])
def test_soft_original_is_not_spare_beside_its_enlargement(scale):
    original = encode_jpeg(make_textured_image(1).filter(ImageFilter.GaussianBlur(1.5)), 85)
    assert not is_spare(original, export_frame(original, scale, 90))


def test_rounding_of_flat_blocks_leaves_no_residual():
    """At quality 40, each of these blocks decodes to one level, which may be half a level from its DC coefficient."""
    source = np.rint(np.random.default_rng(0).normal(np.linspace(20, 40, 400), 0.5, (80, 400))).astype(np.uint8)
    copy = decode_image(encode_jpeg(Image.fromarray(source), 40))
    steps = np.float32(copy.quantization[0])
    assert measure_residuals(np.asarray(copy), source, steps, steps / 2, fit_filter=False).strict_amplitude.max() < 0.5
