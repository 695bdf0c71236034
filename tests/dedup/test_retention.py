"""Tests which files `duplicates` marks as spare, using files on disk."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from benchmarks import retention as spares_benchmark
from benchmarks.support import hard_negatives
from benchmarks.support.augmentations import COMMON_EDITS, scale_image
from sqlcbir.errors import OptionError
from sqlcbir.filesystem import source_files
from sqlcbir.matching import verification
from tests.support.synthetic_images import encode_to_bytes, make_textured_image

Tag = ExifTags.Base


def make_camera_exif(taken_at="2020:05:06 07:08:09", size=(600, 400), **tags):
    exif = Image.Exif()
    exif[Tag.Make] = "Camera"
    sizes = {Tag.ExifImageWidth: size[0], Tag.ExifImageHeight: size[1]}
    exif[ExifTags.IFD.Exif] = {
        Tag.DateTimeOriginal: taken_at,
        **sizes,
        **{Tag[name]: value for name, value in tags.items()},
    }
    return exif


@pytest.fixture
def identical_pair(workspace):
    workspace.save("lib/copy of a.jpg", workspace.save("lib/a.jpg", make_textured_image(1)).read_bytes())
    workspace.ingest()
    assert workspace.list_spares() == ["copy of a.jpg"]
    return workspace


def corrupt_preserving_stat(path):
    status, content = path.stat(), path.read_bytes()
    path.write_bytes(content[:-900] + bytes(900))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


FILE_FAULTS = {
    "deleted": Path.unlink,
    "moved away": lambda path: path.rename("elsewhere.jpg"),
    "truncated to zero bytes": lambda path: path.write_bytes(b""),
    "corrupted with size and mtime preserved": corrupt_preserving_stat,
    "replaced by a directory": lambda path: (path.unlink(), path.mkdir()),
    "replaced by a FIFO": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("fault", FILE_FAULTS)
@pytest.mark.parametrize("name", ["a.jpg", "copy of a.jpg"])
def test_intact_file_is_keeper_when_identical_file_is_unreadable(identical_pair, name, fault):
    FILE_FAULTS[fault](Path("lib", name))
    ((first, second),) = identical_pair.list_groups()
    assert (second, first[2]) == ((name, "identical", False), False)


@pytest.mark.parametrize("fault", FILE_FAULTS)
def test_downscaled_copy_is_not_spare_when_original_is_unreadable(workspace, fault):
    original = workspace.save("lib/a.jpg", make_textured_image(1))
    workspace.save("lib/small.jpg", make_textured_image(1).reduce(2))
    workspace.ingest()
    assert workspace.list_spares() == ["small.jpg"]
    FILE_FAULTS[fault](original)
    assert workspace.list_spares() == []


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize(("name", "target"), [("a.jpg", "copy of a.jpg"), ("copy of a.jpg", "a.jpg")])
def test_link_to_keeper_is_not_spare(identical_pair, link, name, target):
    os.remove(f"lib/{name}")
    link(os.path.abspath(f"lib/{target}"), f"lib/{name}")
    assert identical_pair.list_spares() == []


def test_file_in_symlinked_directory_is_not_spare(workspace):
    workspace.save("lib/backup/a.jpg", workspace.save("lib/photos/a.jpg", make_textured_image(1)).read_bytes())
    workspace.ingest()
    shutil.rmtree("lib/photos")
    os.symlink("backup", "lib/photos")
    assert workspace.list_spares() == []


def test_symlink_alias_is_detected_without_inode_numbers(workspace, monkeypatch):
    for name in "one/a.jpg", "two/a.jpg", "three/a.jpg":
        workspace.save(f"lib/{name}", encode_to_bytes(make_textured_image(1), "JPEG"))
    workspace.ingest()
    shutil.rmtree("lib/two")
    os.symlink("one", "lib/two")
    original_stat = source_files.SourceFile.from_path

    def stat_without_inode(path):
        file = original_stat(path)
        times = {name: getattr(file.stat_result, name) for name in ("st_mtime_ns", "st_ctime_ns")}
        return file._replace(stat_result=os.stat_result((file.stat_result[0], 0, *file.stat_result[2:]), times))

    monkeypatch.setattr(source_files.SourceFile, "from_path", stat_without_inode)
    assert workspace.list_spares() == ["three/a.jpg"]


def test_freed_bytes_count_hard_links_once_and_only_if_all_are_spare(workspace):
    workspace.save("lib/a.jpg", make_textured_image(1))
    small = workspace.save("lib/small.jpg", make_textured_image(1).reduce(2))
    os.link(small, "lib/small too.jpg")
    workspace.ingest()
    assert sum(member.freed for member in workspace.collection.duplicates()[0]) == small.stat().st_size
    os.link(small, "outside.jpg")
    assert sum(member.freed for member in workspace.collection.duplicates()[0]) == 0


def test_no_spare_when_keeper_is_deleted_during_run(identical_pair, monkeypatch):
    from sqlcbir.dedup.grouping import pipeline

    decide = pipeline.decide_retention
    monkeypatch.setattr(pipeline, "decide_retention", lambda *args: (decide(*args), os.remove("lib/a.jpg"))[0])
    assert identical_pair.list_spares() == []


def test_files_outside_allowed_directories_are_not_read(identical_pair, tmp_path):
    assert identical_pair.list_spares(originals=["lib"]) == ["copy of a.jpg"]
    for allowed in False, [], "li", [tmp_path / "other"]:
        assert identical_pair.list_groups(originals=allowed) == [
            [("a.jpg", "keeper", False), ("copy of a.jpg", "identical", False)]
        ]


EXPORTS = {
    "half.jpg": lambda image: (scale_image(image, 0.5), {}),
    "enlarged.jpg": lambda image: (scale_image(image, 1.5), {"quality": 95}),
    "doubled.png": lambda image: (scale_image(image, 2, Image.Resampling.BICUBIC), {}),
    "enlarged from a small one.jpg": lambda image: (scale_image(scale_image(image, 0.5), 2.8), {}),
    "mirrored.jpg": lambda image: (ImageOps.mirror(image), {"quality": 98}),
    "rotated.jpg": lambda image: (image.rotate(90, expand=True), {"quality": 60}),
    "re-encoded at higher quality.jpg": lambda image: (image, {"quality": 96}),
    "low quality.jpg": lambda image: (image, {"quality": 30}),
    "converted.png": lambda image: (image, {}),
    "converted.webp": lambda image: (image, {"quality": 70}),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_keeper_is_selected_by_pixel_evidence_alone(workspace, name):
    """The tie-breakers (shorter name, older file) favor the export, and neither file has metadata."""
    original = encode_to_bytes(make_textured_image(1, (602, 405)), "JPEG", quality=85)
    export, options = EXPORTS[name](Image.open(workspace.save("source.jpg", original)))
    workspace.save(f"lib/a{Path(name).suffix}", export, **options)
    workspace.save("lib/exports/copy (2).jpg", original)
    workspace.ingest()
    is_spare = name not in ("mirrored.jpg", "rotated.jpg")
    assert workspace.list_groups() == [
        [("exports/copy (2).jpg", "keeper", False), (f"a{Path(name).suffix}", "copy", is_spare)]
    ]


def test_lossless_original_is_keeper_over_jpeg_export(workspace):
    workspace.save("lib/a.jpg", make_textured_image(1))
    workspace.save("lib/z.png", make_textured_image(1))
    workspace.ingest()
    assert workspace.list_spares() == ["a.jpg"]


def test_camera_metadata_breaks_ties_and_prevents_deletion(workspace):
    workspace.save("lib/a.jpg", make_textured_image(1))
    workspace.save("lib/b.jpg", make_textured_image(1), exif=make_camera_exif())
    workspace.save("lib/c.jpg", make_textured_image(2))
    workspace.save("lib/d.jpg", make_textured_image(2).reduce(2), exif=make_camera_exif())
    workspace.ingest()
    assert workspace.list_groups() == [
        [("b.jpg", "keeper", False), ("a.jpg", "copy", True)],
        [("c.jpg", "keeper", False), ("d.jpg", "copy", False)],
    ]
    reasons = [member.reason for group in workspace.collection.duplicates() for member in group]
    assert ["camera data" in reason for reason in reasons] == [True, True, False, True]


def test_heic_original_is_keeper_over_jpeg_export(workspace):
    heif = pytest.importorskip("pillow_heif", reason="needs the heic extra")
    heif.from_pillow(make_textured_image(1)).save(workspace.save("lib/z.heic", b""), quality=60)
    workspace.save("lib/a.jpg", heif.open_heif("lib/z.heic").to_pillow(), quality=97)
    workspace.ingest()
    assert workspace.list_spares() == ["a.jpg"]


@pytest.mark.parametrize("preview", [(600, 400), (150, 100)])
def test_raw_file_and_its_jpeg_are_not_spare(workspace, preview):
    workspace.save("lib/a.jpg", make_textured_image(1))
    workspace.save("lib/a.tif", make_textured_image(1).resize(preview), tiffinfo={Tag.DNGVersion: b"\1\4\0\0"})
    workspace.ingest()
    assert (
        [len(group) for group in workspace.list_groups()],
        workspace.list_spares(),
        workspace.list_spares(prefer="*.jpg"),
    ) == ([2], [], [])


def test_motion_photo_and_16_bit_image_are_never_spare(workspace):
    still = encode_to_bytes(make_textured_image(1), "JPEG")
    workspace.save("lib/a.jpg", still)
    workspace.save("lib/b.jpg", still + b"ftypmp42" * 5000)
    gray_pixels = np.asarray(make_textured_image(2).convert("L"))
    workspace.save("lib/c.png", Image.fromarray(gray_pixels))
    workspace.save("lib/d.png", Image.fromarray(gray_pixels * np.uint16(257)))
    workspace.ingest()
    assert workspace.list_spares() == ["a.jpg", "c.png"]
    assert workspace.list_spares(prefer=["a.jpg", "c.png"]) == []


@pytest.mark.parametrize(
    "pattern", ["Trip [2019]", "trip [2019]/*", "lib/Trip [2019]/", "SMALL.*", "./lib/*/small.jpg", "{home}/lib/Trip*"]
)
def test_prefer_selects_the_keeper_but_a_better_file_is_not_spare(workspace, tmp_path, pattern):
    workspace.save("lib/a.jpg", make_textured_image(1))
    workspace.save(
        "lib/same.jpg", workspace.save("lib/Trip [2019]/small.jpg", make_textured_image(1).reduce(2)).read_bytes()
    )
    workspace.ingest()
    assert workspace.list_groups(prefer=pattern.format(home=tmp_path)) == [
        [("Trip [2019]/small.jpg", "keeper", False), ("same.jpg", "identical", True), ("a.jpg", "copy", False)]
    ]


def test_prefer_pattern_without_match_raises_option_error(identical_pair):
    with pytest.raises(OptionError, match=r"No stored path matches 'orginals/\*'"):
        identical_pair.list_spares(prefer="orginals/*")


def add_date_stamp(image):
    ImageDraw.Draw(image).text((520, 370), "'98 7 14", "orange")
    return image


EDIT_AUGMENTATIONS = {
    **COMMON_EDITS,
    "a date stamp": add_date_stamp,
    "99% crop": lambda image: image.crop((3, 2, 597, 398)),
    "3% brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.03),
    "sharpened": lambda image: image.filter(ImageFilter.UnsharpMask(2, 100, 0)),
}


@pytest.mark.parametrize("edit", EDIT_AUGMENTATIONS)
def test_an_edit_is_grouped_only_on_request_and_is_never_spare(workspace, edit):
    workspace.save("lib/a.jpg", make_textured_image(1))
    workspace.save("lib/b.jpg", EDIT_AUGMENTATIONS[edit](make_textured_image(1)))
    workspace.ingest()
    assert workspace.list_groups() == []
    assert workspace.list_groups(kind="edit") == [[("a.jpg", "keeper", False), ("b.jpg", "edit", False)]]


def test_copy_of_edit_is_spare_relative_to_that_edit(workspace):
    workspace.save("lib/a.jpg", make_textured_image(1))
    workspace.save("lib/crop.jpg", make_textured_image(1).crop((100, 50, 500, 350)))
    workspace.save("lib/crop small.jpg", make_textured_image(1).crop((100, 50, 500, 350)).reduce(2))
    workspace.ingest()
    (group,) = workspace.collection.duplicates(kind="edit")
    names = {member.id: Path(member.path).stem for member in group}
    assert [(names[member.id], member.kind, member.spare, names[member.compared_with]) for member in group[1:]] == [
        ("crop", "edit", False, "a"),
        ("crop small", "copy", True, "crop"),
    ]


def test_burst_frames_are_classified_as_shots(workspace):
    panorama = make_textured_image(1, (640, 420))
    workspace.save("lib/pan 1.jpg", panorama.crop((0, 0, 600, 400)))
    workspace.save("lib/pan 2.jpg", panorama.crop((25, 10, 625, 410)))
    for index in 1, 2:
        workspace.save(
            f"lib/timed {index}.jpg",
            make_textured_image(2),
            quality=90 + index,
            exif=make_camera_exif(SubsecTimeOriginal=f"{index}5"),
        )
    changed_frame = make_textured_image(3)
    changed_frame.paste(changed_frame.crop((100, 100, 120, 112)), (300, 200))
    workspace.save("lib/tripod 1.jpg", make_textured_image(3))
    workspace.save("lib/tripod 2.jpg", changed_frame)
    workspace.ingest()
    assert workspace.list_groups(kind="edit") == []
    assert workspace.list_groups(kind="shot") == [
        [(f"{name} 1.jpg", "keeper", False), (f"{name} 2.jpg", "shot", False)] for name in ("pan", "timed", "tripod")
    ]


def test_still_exposures_that_differ_only_in_their_noise_are_not_spare(workspace):
    for index, frame in enumerate(spares_benchmark.generate_burst(make_textured_image(1), np.random.default_rng(0))):
        workspace.save(f"lib/{index}.jpg", frame)
    workspace.save("lib/3.jpg", next(spares_benchmark.generate_burst(make_textured_image(1), np.random.default_rng(1))))
    workspace.ingest()
    assert workspace.list_spares() == []


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_forms_differing_in_one_digit_are_partitioned_with_linear_comparison_count(workspace, suffix, monkeypatch):
    for seed in range(16):
        workspace.save(f"lib/{seed}.{suffix}", hard_negatives.draw_invoice(seed, (827, 1169)))
    workspace.save("lib/resaved.jpg", hard_negatives.draw_invoice(11, (827, 1169)), quality=75)
    workspace.ingest()
    calls, compare = [], verification.compare_pixels
    monkeypatch.setattr(
        verification, "compare_pixels", lambda *pair, **options: calls.append(1) or compare(*pair, **options)
    )
    assert workspace.list_groups() == [[(f"11.{suffix}", "keeper", False), ("resaved.jpg", "copy", True)]]
    assert len(calls) <= 2 * 17


def test_screenshots_differing_only_in_clock_are_not_grouped(workspace):
    for seed in range(4):
        workspace.save(f"lib/{seed}.png", hard_negatives.draw_screenshot(seed, make_textured_image(1)))
    workspace.ingest()
    assert workspace.list_groups() == []


def test_icons_differing_in_alpha_or_orientation_are_not_spare(workspace):
    for seed in range(24):
        workspace.save(f"lib/{seed}.png", hard_negatives.draw_icon(seed))
    workspace.save("lib/again.webp", hard_negatives.draw_icon(10), lossless=True)
    workspace.save(
        "lib/flattened.png",
        Image.alpha_composite(Image.new("RGBA", (96, 96), "white"), hard_negatives.draw_icon(9)).convert("RGB"),
    )
    workspace.ingest()
    assert workspace.list_spares() == ["again.webp"]


def test_segmentation_masks_are_not_grouped(workspace):
    for index in range(3):
        mask = Image.new("L", (200, 200))
        ImageDraw.Draw(mask).ellipse((20 * index, 50, 150, 150), 1 + index % 2)
        workspace.save(f"lib/{index}.png", mask)
    workspace.ingest()
    assert workspace.list_groups() == []


@pytest.mark.parametrize("suffix", ["gif", "tif", "png", "webp"])
def test_multi_frame_files_with_only_first_frame_equal_are_not_copies(workspace, suffix):
    first_frame, options = make_textured_image(1, (150, 100)), {"save_all": True, "lossless": True}
    for name, seeds in ("a", [2, 3]), ("b", [2, 4]), ("c", [2]), ("d", []):
        workspace.save(
            f"lib/{name}.{suffix}",
            first_frame,
            append_images=[make_textured_image(seed, (150, 100)) for seed in seeds],
            **options,
        )
    workspace.save(f"lib/e.{suffix}", Path(f"lib/a.{suffix}").read_bytes() + b"\0\0")
    workspace.ingest()
    assert workspace.list_groups(kind="shot") == [[(f"a.{suffix}", "keeper", False), (f"e.{suffix}", "copy", True)]]


def test_where_and_among_find_cross_set_duplicates_and_limit_spares_to_where(workspace):
    for name, image in {
        "test/leak.jpg": make_textured_image(1),
        "train/leak.jpg": make_textured_image(1),
        "test/better.jpg": make_textured_image(2),
        "train/worse.jpg": make_textured_image(2).reduce(2),
        "test/crop.jpg": make_textured_image(3).crop((100, 50, 500, 350)),
        "train/whole.jpg": make_textured_image(3),
        "test/twice 1.jpg": make_textured_image(4),
        "test/twice 2.jpg": make_textured_image(4),
        "train/twice 1.jpg": make_textured_image(5),
        "train/twice 2.jpg": make_textured_image(5),
        "other/leak.jpg": make_textured_image(1),
    }.items():
        workspace.save(f"lib/{name}", image)
    workspace.ingest()
    filters = {"where": "path GLOB :pattern", "among": "path GLOB '*/train/*'", "params": {"pattern": "*/test/*"}}
    assert workspace.list_groups(kind="edit", **filters) == [
        [("train/leak.jpg", "keeper", False), ("test/leak.jpg", "identical", True)],
        [("train/whole.jpg", "keeper", False), ("test/crop.jpg", "edit", False)],
        [("train/worse.jpg", "keeper", False), ("test/better.jpg", "copy", False)],
    ]
    assert workspace.list_spares(kind="identical", where="path GLOB '*/test/*'") == ["test/twice 2.jpg"]


def test_spares_output_preserves_path_bytes_and_is_empty_after_deletion(workspace, run_cli):
    names = [b"lib/two\nlines.jpg", b"lib/caf\xe9 copy.jpg", b"lib/-rf copy.jpg"]
    original = workspace.save("lib/a.jpg", make_textured_image(1))
    for name in names:
        workspace.save(os.fsdecode(name), original.read_bytes())
    workspace.ingest()

    rejected_result = run_cli("duplicates", "photos.db", "--spares")
    null_separated_result = run_cli("duplicates", "photos.db", "--spares", "-0", "--sheet", "groups.png")

    assert (rejected_result.exit_code, rejected_result.stdout, "Add -0" in rejected_result.stderr) == (1, "", True)
    assert sorted(null_separated_result.stdout_bytes.split(b"\0")) == sorted([*names, b""])
    assert len(json.loads(run_cli("duplicates", "photos.db", "--spares", "--json").stdout)) == 3
    assert Image.open("groups.png").width > 1000
    for name in names:
        os.remove(name)
    second_result = run_cli("duplicates", "photos.db", "--spares")
    assert (second_result.stdout, "Missing or changed since they were ingested: 3" in second_result.stderr) == (
        "",
        True,
    )
    assert run_cli("duplicates", "photos.db", "-0").exit_code == 2


def test_regression_files_have_expected_groups(workspace, dataset_directory):
    pytest.importorskip("pillow_heif", reason="needs the heic extra")
    for name in "different", "keep":
        shutil.copytree(dataset_directory / "reported" / name, f"lib/{name}")
    workspace.ingest()
    assert [[(Path(name).name, *rest) for name, *rest in group] for group in workspace.list_groups(kind="shot")] == [
        [("original.heic", "keeper", False), ("export.jpg", "copy", True)],
        [
            ("original.jpg", "keeper", False),
            ("b-enlarged.jpg", "copy", True),
            ("c-mirrored.jpg", "copy", False),
            ("a-watermarked.jpg", "edit", False),
        ],
    ]


def test_benchmark_library_has_no_false_spares(dataset_directory, tmp_path):
    spares_benchmark.build_library(dataset_directory, tmp_path, stride=10)
    counts = spares_benchmark.count_spares(spares_benchmark.find_spares(tmp_path)).values()
    assert sum(count["wrong"] for count in counts) == 0
    assert sum(count["right"] for count in counts) >= 85
