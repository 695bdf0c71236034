import apsw
import numpy as np
import pytest
from PIL import Image, ImageFilter

import sqlcbir
from tests.support.synthetic_images import encode_to_bytes, make_textured_image


def make_frame(offset, blur=0, motion=1, gain=1, noise=1, scale=1):
    """Return a JPEG frame of a burst, panned by `offset` pixels. `motion` is the length of a horizontal blur."""
    frame = make_textured_image(77, (660, 420)).crop((offset, 0, offset + 600, 400))
    pixels = np.asarray(frame.filter(ImageFilter.GaussianBlur(blur)), float)
    pixels = np.mean([np.roll(pixels, shift, axis=1) for shift in range(motion)], axis=0) * gain
    pixels += np.random.default_rng(offset).normal(0, noise, (400, 600, 1))
    frame = Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).resize((int(600 * scale), int(400 * scale)))
    return encode_to_bytes(frame, "JPEG", quality=92)


def ingest_files(directory, contents_by_name):
    for name, content in contents_by_name.items():
        (directory / name).write_bytes(content)
    collection = sqlcbir.Collection(apsw.Connection(str(directory / "photos.db")))
    collection.ingest(directory, workers=1)
    return collection


def get_keeper(collection, **options):
    (group,) = collection.duplicates(**{"kind": "shot"} | options)
    assert not any(member.spare for member in group)
    return group[0].path, group[0].reason


@pytest.mark.parametrize(
    ("defect", "reason"),
    [
        ({"blur": 0.8}, "sharpest of these shots"),
        ({"motion": 4}, "sharpest of these shots"),
        ({"blur": 0.8, "noise": 10}, "sharpest of these shots"),
        ({"scale": 0.6}, "more pixels than image 1"),
        ({"gain": 0.5}, "better exposed than image 1"),
    ],
)
def test_frame_with_a_defect_is_not_the_keeper_although_its_name_sorts_first(tmp_path, defect, reason):
    collection = ingest_files(tmp_path, {"a.jpg": make_frame(20, **defect), "b.jpg": make_frame(0)})
    keeper_path, keeper_reason = get_keeper(collection)
    assert keeper_path == "b.jpg"
    assert reason in keeper_reason


@pytest.mark.parametrize("gain", [0.35, 2])
def test_well_exposed_frame_wins_over_a_slightly_sharper_one(tmp_path, gain):
    collection = ingest_files(tmp_path, {"a.jpg": make_frame(20, gain=gain), "b.jpg": make_frame(0, blur=0.5)})
    assert get_keeper(collection) == ("b.jpg", "Keeper: it is better exposed than image 1, the sharpest other shot.")


def test_sharpest_of_a_burst_is_the_keeper_unless_another_is_preferred(tmp_path):
    blurs = 1.5, 0.9, 0, 0.6
    collection = ingest_files(tmp_path, {f"{i}.jpg": make_frame(15 * i, blur) for i, blur in enumerate(blurs)})
    assert get_keeper(collection) == ("2.jpg", "Keeper: it is the sharpest of these shots.")
    assert get_keeper(collection, prefer=["0.jpg"]) == ("0.jpg", "Keeper: it is preferred.")


def test_shots_without_files_are_compared_by_their_thumbnails():
    collection = sqlcbir.Collection(apsw.Connection(":memory:"))
    collection.add({"a": make_frame(20, blur=1.5), "b": make_frame(0)})
    assert get_keeper(collection)[0] == "b"


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
@pytest.mark.parametrize("kind", ["edit", "shot"])
def test_truncated_jpeg_with_an_end_marker_is_not_the_keeper(tmp_path, options, kind):
    content = encode_to_bytes(make_textured_image(1), "JPEG", quality=90, **options)
    truncated = content[: len(content) * 6 // 10] + b"\xff\xd9"
    collection = ingest_files(tmp_path, {"photo.jpg": truncated, "photo (2).jpg": content})
    (group,) = collection.duplicates(kind=kind)
    assert [member.path for member in group] == ["photo (2).jpg", "photo.jpg"]
