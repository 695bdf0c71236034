"""An imported vector is assigned to the image that it was exported for, or the import is rejected."""

import os
from contextlib import closing
from pathlib import Path

import apsw
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import sqlcbir
from tests.support.synthetic_images import make_shapes_image

FILE_NAMES = ["b.png", "c.png", "d.png"]


@pytest.fixture(autouse=True)
def exported_library(tmp_path, monkeypatch, run_cli):
    """A database in which `FILE_NAMES[n]` has image seed n and id n + 1. export.npz has basis vector n for it."""
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    for seed, name in enumerate(FILE_NAMES):
        make_shapes_image(seed).save(Path("images", name))
    ingest_images()
    np.savez("input.npz", paths=[f"images/{name}" for name in FILE_NAMES], vectors=np.eye(3))
    run_cli("vectors", "photos.db", "clip", "--import", "input.npz")
    assert run_cli("vectors", "photos.db", "clip", "--export", "export.npz").exit_code == 0


def ingest_images():
    with closing(apsw.Connection("photos.db")) as connection:
        sqlcbir.Collection(connection).ingest("images", workers=1)


def swap_names():
    for old_name, new_name in ("b.png", "temporary"), ("c.png", "b.png"), ("temporary", "c.png"):
        Path("images", old_name).rename(Path("images", new_name))
    ingest_images()


def rebuild_database():
    Path("photos.db").unlink()
    make_shapes_image(9).save("images/a.png")  # It shifts every id by one.
    ingest_images()


def edit_metadata():
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text("Title", "A caption")
    make_shapes_image(0).save("images/b.png", pnginfo=png_info)
    ingest_images()


def rename_to_invalid_utf8():
    os.rename(b"images/b.png", b"images/caf\xe9.png")
    os.rename("images/c.png", "images/caf\ufffdE9.png")
    ingest_images()


def remove_digests():
    with np.load("export.npz") as export:
        arrays = {name: export[name] for name in export if name != "digests"}
    np.savez("export.npz", **arrays)


def assert_import_matches_images(run_cli):
    result = run_cli("vectors", "photos.db", "copy", "--import", "export.npz")
    assert result.exit_code == 0, result.stderr
    with closing(apsw.Connection("photos.db")) as connection:
        collection = sqlcbir.Collection(connection)
        for seed, vector in enumerate(np.eye(3)):
            assert collection.search(vectors={"copy": vector})[0].id == collection.search(make_shapes_image(seed))[0].id


def assert_import_rejected(run_cli, expected_message):
    result = run_cli("vectors", "photos.db", "copy", "--import", "export.npz")
    assert (result.exit_code, expected_message in result.stderr) == (1, True), result.stderr
    with closing(apsw.Connection("photos.db")) as connection:
        assert "copy" not in sqlcbir.Collection(connection).info()["vectors"]


@pytest.mark.parametrize("apply_change", [swap_names, rebuild_database, edit_metadata, remove_digests])
def test_import_matches_images_after_change(run_cli, apply_change):
    apply_change()
    assert_import_matches_images(run_cli)


@pytest.mark.parametrize("apply_change", [swap_names, rebuild_database])
def test_import_without_digests_rejects_id_path_mismatch(run_cli, apply_change):
    remove_digests()
    apply_change()
    assert_import_rejected(run_cli, "id 1 is not stored as images/b.png")


def test_import_rejects_vector_of_replaced_image(run_cli):
    Image.new("RGB", (64, 64), "red").save("images/c.png")
    ingest_images()
    assert_import_rejected(run_cli, "images/c.png, with the id 2")


def test_import_rejects_array_length_mismatch(run_cli):
    with np.load("export.npz") as export:
        arrays = dict(export)
    np.savez("export.npz", **arrays | {"digests": arrays["digests"][:2]})
    assert_import_rejected(run_cli, "differ in length")


@pytest.mark.parametrize("apply_change", [remove_digests, rebuild_database])
def test_non_utf8_names_round_trip(run_cli, apply_change):
    rename_to_invalid_utf8()
    assert run_cli("vectors", "photos.db", "clip", "--export", "export.npz").exit_code == 0
    apply_change()
    assert_import_matches_images(run_cli)


def test_set_vectors_accepts_non_utf8_file_name():
    rename_to_invalid_utf8()
    with closing(apsw.Connection("photos.db")) as connection:
        collection = sqlcbir.Collection(connection)
        collection.set_vectors("named", [b"images/caf\xe9.png"], [[1, 2]])
        assert collection.vectors("named")[0].tolist() == [1]
