"""The pixel conditions for a spare: orientation, color space, derivation and integrity."""

import gc
import io
import shutil
import subprocess
import weakref

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageDraw, ImageEnhance, ImageFont, ImageOps

from benchmarks.support import hard_negatives
from benchmarks.support.augmentations import scale_image
from sqlcbir.imaging.full_resolution import load_high_res
from sqlcbir.matching.image_handles import read_query_image
from sqlcbir.matching.verification import compare_files
from tests.support.encoded_images import build_icc_profile
from tests.support.synthetic_images import encode_to_bytes, make_textured_image

WIDE_PROFILES = {
    "Display P3": build_icc_profile([(0.5151, 0.2412, -0.001), (0.292, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)], 2.2),
    "Adobe RGB": build_icc_profile([(0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)], 2.2),
}


def encode_jpeg(image, quality=92, **options):
    return encode_to_bytes(image, "JPEG", quality=quality, **options)


def decode_image(content):
    return Image.open(io.BytesIO(content))


def compare_bytes(keeper, copy):
    return compare_files(read_query_image(keeper), read_query_image(copy)).quality


def is_spare(copy, keeper):
    quality = compare_bytes(keeper, copy)
    return quality is not None and quality.get_keep_reason() is None


def make_orientation_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def make_saturated_photo():
    return ImageEnhance.Color(make_textured_image(1)).enhance(4)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_copy_is_spare_only_if_it_displays_in_the_same_orientation(orientation):
    untagged, tagged = (
        encode_jpeg(make_textured_image(1)),
        encode_jpeg(make_textured_image(1), exif=make_orientation_exif(orientation)),
    )
    upright = encode_jpeg(ImageOps.exif_transpose(decode_image(tagged)), 80)
    assert "different orientations" in compare_bytes(untagged, tagged).get_keep_reason()
    assert "different orientations" in compare_bytes(tagged, untagged).get_keep_reason()
    assert (is_spare(upright, tagged), is_spare(upright, untagged)) == (True, False)


def test_file_comparison_holds_no_reference_to_the_decoded_pixels():
    images = [read_query_image(encode_jpeg(make_textured_image(1), quality)) for quality in (92, 70)]
    pixel_references = [weakref.ref(image.load_high_res(1).pixels) for image in images]
    comparison = compare_files(*images)
    del images
    gc.collect()
    assert (comparison.relation, comparison.quality.is_first_better) == ("copy", True)
    assert [reference() for reference in pixel_references] == [None, None]


def test_symmetric_image_with_orientation_tag_is_not_spare():
    symmetric = Image.blend(make_textured_image(1), make_textured_image(1).rotate(180), 0.5)
    assert not is_spare(encode_jpeg(symmetric, exif=make_orientation_exif(3)), encode_jpeg(symmetric))


@pytest.mark.parametrize("profile", WIDE_PROFILES)
@pytest.mark.parametrize("scale", [1, 0.5])
@pytest.mark.parametrize("is_converted", [True, False])
def test_a_wide_gamut_original_is_the_keeper_of_its_untagged_export(workspace, profile, scale, is_converted):
    original = workspace.save("lib/photo (2).jpg", make_saturated_photo(), icc_profile=WIDE_PROFILES[profile])
    export = Image.open(original)
    if is_converted:
        export = ImageCms.profileToProfile(export, io.BytesIO(WIDE_PROFILES[profile]), ImageCms.createProfile("sRGB"))
    workspace.save("lib/photo.jpg", scale_image(export, scale), quality=95)
    workspace.ingest()
    assert workspace.list_groups() == [[("photo (2).jpg", "keeper", False), ("photo.jpg", "copy", True)]]
    assert [match.kind for match in workspace.collection.lookup("lib/photo.jpg")] == ["identical", "copy"]


@pytest.mark.parametrize("profile", [WIDE_PROFILES["Display P3"], b"unparsable"], ids=["valid", "unparsable"])
@pytest.mark.parametrize("scale", [1, 0.5])
def test_file_with_icc_profile_is_not_spare_if_keeper_lacks_it(profile, scale):
    tagged = encode_jpeg(scale_image(make_textured_image(1), scale), icc_profile=profile)
    assert "color profile" in compare_bytes(encode_jpeg(make_textured_image(1)), tagged).get_keep_reason()
    assert is_spare(tagged, encode_jpeg(make_textured_image(1), icc_profile=profile))


def test_srgb_profile_does_not_prevent_deletion():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert is_spare(encode_jpeg(make_textured_image(1), icc_profile=profile), encode_jpeg(make_textured_image(1)))


@pytest.mark.parametrize("mode", ["CMYK", "LAB"])
def test_cmyk_or_lab_file_is_not_spare_if_keeper_is_rgb(mode):
    quality = compare_bytes(
        encode_to_bytes(make_textured_image(1)),
        encode_to_bytes(scale_image(make_textured_image(1), 0.5).convert(mode), "TIFF"),
    )
    assert "color profile" in quality.get_keep_reason()


@pytest.mark.parametrize(("file_format", "quality"), [("JPEG", 50), ("JPEG", 80), ("JPEG", 96), ("WEBP", 80)])
@pytest.mark.parametrize("sigma", [0.7, 2])
def test_a_frame_with_independent_noise_is_not_spare(file_format, quality, sigma):
    scene, random = np.asarray(make_textured_image(1)), np.random.default_rng(0)
    frames = (np.rint(scene + random.normal(0, sigma, scene.shape)).clip(0, 255).astype(np.uint8) for _ in range(2))
    first, second = (encode_to_bytes(Image.fromarray(frame), file_format, quality=quality) for frame in frames)
    assert (is_spare(first, second), is_spare(second, first)) == (False, False)
    assert is_spare(encode_to_bytes(decode_image(first), file_format, quality=quality - 25), first)


@pytest.mark.parametrize("seed", range(12))
def test_export_with_faint_local_edit_is_not_spare(seed):
    random, clean = np.random.default_rng(seed), make_textured_image(seed)
    scale, resample = [1, 0.75, 0.5][seed % 3], Image.Resampling(random.integers(1, 4))
    x, y = random.integers(0, np.subtract(clean.size, 7))
    pixels = np.array(clean, np.int16)
    pixels[y : y + 7, x : x + 7] += 10
    source, edited = clean, Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    if seed % 2:
        source, edited = edited, source
    original = encode_jpeg(source, 95)
    assert not is_spare(encode_jpeg(scale_image(edited, scale, resample), 85), original)
    assert is_spare(encode_jpeg(scale_image(decode_image(original), scale, resample), 85), original)


@pytest.mark.parametrize("opacity", [25, 60, 160])
@pytest.mark.parametrize("watermark_scale", [1, 0.6])
def test_resized_copy_is_spare_despite_watermarked_export(workspace, opacity, watermark_scale):
    original = Image.open(workspace.save("lib/original.jpg", make_textured_image(1, (900, 600))))
    watermarked = scale_image(original, watermark_scale)
    position, font = (watermarked.width - 60, watermarked.height - 20), ImageFont.load_default(12)
    ImageDraw.Draw(watermarked, "RGBA").text(position, "(c) 2020", (255, 255, 255, opacity), font)
    workspace.save("lib/marked.jpg", watermarked)
    workspace.save("lib/small.jpg", scale_image(original, 0.3), quality=80)
    workspace.ingest()
    assert workspace.list_spares() == ["small.jpg"]


@pytest.mark.parametrize("scale", [0.15, 0.35, 0.6])
def test_resized_screenshot_is_not_spare_for_a_different_screenshot(workspace, scale):
    for seed in 0, 6, 8:
        workspace.save(f"lib/{seed}.jpg", hard_negatives.draw_screenshot(seed, make_textured_image(1)))
    workspace.save(
        "lib/small.jpg", scale_image(hard_negatives.draw_screenshot(9, make_textured_image(1)), scale), quality=80
    )
    workspace.ingest()
    assert workspace.list_spares() == []


JPEG_OPTIONS = {
    "baseline": {},
    "optimized 4:4:4": {"optimize": True, "subsampling": 0},
    "restart markers": {"restart_marker_blocks": 7},
    "progressive": {"progressive": True},
}


@pytest.mark.parametrize(
    ("original_quality", "copy_quality"), [(90, 88), (90, 85), (85, 80), (75, 70), (90, 75), (80, 90)]
)
def test_original_is_not_spare_beside_its_reencoding(original_quality, copy_quality):
    original = encode_jpeg(make_textured_image(1), original_quality)
    copy = encode_jpeg(decode_image(original), copy_quality)
    assert not is_spare(original, copy)
    assert is_spare(copy, original) or 0 < original_quality - copy_quality <= 5


@pytest.mark.parametrize("command", ["convert - jpg:-", "ffmpeg -v error -i - -q:v 2 -f mjpeg -"])
def test_original_is_not_spare_beside_a_reencoding_by_another_program(dataset_directory, command):
    if not shutil.which(command.split()[0]):
        pytest.skip(f"needs {command.split()[0]}")
    for path in sorted(dataset_directory.glob("wang/*/*"))[::200]:
        copy = subprocess.check_output(command.split(), input=path.read_bytes())
        assert not is_spare(path.read_bytes(), copy), path


@pytest.mark.skipif(not shutil.which("convert"), reason="needs ImageMagick")
def test_reencoding_with_the_fast_dct_is_neither_spare_nor_a_sibling_frame():
    image = make_textured_image(1).convert("L").reduce(3).point(lambda level: np.clip(3 * level - 256, 30, 225))
    original = encode_jpeg(image, 85)
    copy = subprocess.check_output(["convert", "-", "-strip", "-quality", "85", "jpg:-"], input=original)
    assert (is_spare(copy, original), is_spare(original, copy)) == (False, False)
    assert not compare_bytes(original, copy).are_sibling_frames


@pytest.mark.parametrize("options", JPEG_OPTIONS.values(), ids=JPEG_OPTIONS)
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_truncation_before_an_end_marker_is_damage(options, mode):
    content = encode_jpeg(make_textured_image(1, (203, 101)).convert(mode), **options)
    assert not load_high_res(content, 256).is_damaged
    # The last Huffman table of a progressive file precedes its last scan.
    coarse_length = content.rindex(b"\xff\xc4") if "progressive" in options else len(content) // 2
    for length in coarse_length, len(content) - 12:
        assert load_high_res(content[:length] + b"\xff\xd9", 256).is_damaged


def test_a_gap_in_the_scan_data_is_damage():
    content = encode_jpeg(make_textured_image(1))
    assert load_high_res(content[:-3000] + content[-2500:], 256).is_damaged


def test_damaged_file_is_not_the_keeper_of_its_export():
    damaged = encode_jpeg(make_textured_image(1))[:-40] + b"\xff\xd9"
    export = encode_jpeg(scale_image(decode_image(damaged), 0.5))
    quality = compare_bytes(damaged, export)
    assert (quality.swap_sides().is_first_better, quality.get_keep_reason()) == (
        True,
        "one of the two files is damaged",
    )


def test_a_damaged_file_is_not_the_keeper_of_a_group_of_edits(workspace):
    content = encode_jpeg(make_textured_image(1))
    workspace.save("lib/photo.jpg", content[: len(content) * 4 // 5] + b"\xff\xd9")
    workspace.save("lib/photo (2).jpg", content)
    workspace.ingest()
    assert workspace.list_groups(kind="edit") == [[("photo (2).jpg", "keeper", False), ("photo.jpg", "edit", False)]]


@pytest.mark.parametrize("name", ["camera/empty_gps.jpg", "metadata/Kodak_CX7530.jpg", "metadata/Nikon_D70.jpg"])
def test_clipped_original_is_not_spare_beside_a_finer_reencoding(dataset_directory, name):
    if not shutil.which("convert"):
        pytest.skip("needs convert")
    original = (dataset_directory / name).read_bytes()
    assert not is_spare(original, subprocess.check_output(["convert", "-", "-quality", "85", "jpg:-"], input=original))


def test_jpeg_xl_file_is_compared_with_a_lossy_file_of_its_size():
    pytest.importorskip("pillow_jxl", reason="needs the jxl extra")
    image = make_textured_image(1)
    assert not is_spare(encode_to_bytes(image, "JXL", quality=95), encode_to_bytes(image, "WebP", quality=95))
