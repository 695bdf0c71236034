import os
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.synthetic_images import make_textured_image


def test_file_is_omitted_only_if_it_would_be_spare(workspace, run_cli):
    workspace.save("lib/full.jpg", make_textured_image(1))
    workspace.save("lib/small.jpg", make_textured_image(2).reduce(2))
    workspace.ingest()
    os.mkdir("card")
    shutil.copy("lib/full.jpg", "card/same.jpg")
    workspace.save("card/export.jpg", make_textured_image(1).reduce(2))
    expected = [
        workspace.save("card/a crop.jpg", make_textured_image(1).crop((50, 50, 500, 350))),
        workspace.save("card/broken.jpg", b"\xff\xd8\xff junk"),
        workspace.save("card/clip.MOV", b"a video"),
        workspace.save("card/memo.WAV", b"a voice"),
        workspace.save("card/original.jpg", make_textured_image(2)),
        workspace.save("card/raw.cr3", b"no decoder"),
        workspace.save("card/tagged.jpg", Path("lib/full.jpg").read_bytes()),
        workspace.save("card/tagged.xmp", b"<rating>5</rating>"),
        workspace.save("card/under water.GPR", b"no decoder"),
        workspace.save("card/unseen.jpg", make_textured_image(3)),
    ]
    workspace.save("card/index.ctg", b"the camera's own")
    workspace.save("card/.DS_Store", b"litter")

    result = run_cli("lookup", "photos.db", "card/", "--new", "-0")

    assert result.stdout_bytes == b"".join(os.fsencode(path) + b"\0" for path in expected)
    assert "Worth importing: 9 of 11." in result.stderr
    assert "neither checked nor listed: .ctg (1)." in result.stderr
    assert workspace.collection.new_files("card") == list(map(str, expected))


def test_nothing_is_new_once_the_list_has_been_imported(workspace, monkeypatch):
    stored = workspace.save("lib/a.jpg", make_textured_image(1))
    workspace.ingest()
    workspace.save("card/a.jpg", stored.read_bytes())
    workspace.save("card/a.xmp", b"<rating>5</rating>")
    with monkeypatch.context() as patch:
        patch.chdir("card")
        assert workspace.collection.new_files("a.jpg") == ["a.jpg", "a.xmp"]

    os.mkdir("lib/new")
    for path in workspace.collection.new_files("card"):
        shutil.copy2(path, "lib/new")
    workspace.ingest()
    assert workspace.collection.new_files("card") == []


def test_row_counts_as_copy_only_if_its_file_exists_and_is_distinct(workspace):
    stored = workspace.save("lib/a.jpg", make_textured_image(1))
    workspace.ingest()
    workspace.save("card/same.jpg", stored.read_bytes())
    workspace.save("card/small.jpg", make_textured_image(1).reduce(2))
    card_paths = ["card/same.jpg", "card/small.jpg"]
    assert workspace.collection.new_files("card") == []
    assert workspace.collection.new_files("card", where="id > 1") == card_paths
    assert workspace.collection.new_files("lib") == ["lib/a.jpg"]

    workspace.save("lib/a.jpg", bytes(stored.stat().st_size))
    assert workspace.collection.new_files("card") == card_paths
    stored.unlink()
    assert workspace.collection.new_files("card") == card_paths
    stored.symlink_to("../card/same.jpg")
    assert workspace.collection.new_files("card") == card_paths


def test_card_file_is_spare_rather_than_its_imported_copy(workspace):
    card_file = workspace.save("lib/sd/DCIM/1.jpg", make_textured_image(1))
    os.utime(card_file, (1, 1))
    workspace.save("lib/Pictures/A long summer.jpg", card_file.read_bytes())
    workspace.ingest()
    assert [member.path for member in workspace.collection.duplicates()[0] if member.spare] == ["lib/sd/DCIM/1.jpg"]


def test_photo_and_companions_are_listed_unless_all_are_stored(workspace, run_cli):
    for directory in "lib", "card":
        workspace.save(f"{directory}/stored.jpg", make_textured_image(1))
        workspace.save(f"{directory}/stored.MOV", b"its video")
        workspace.save(f"{directory}/live.jpg", make_textured_image(2))
    workspace.ingest()
    expected = [
        "card/live.jpg",
        str(workspace.save("card/live.MOV", b"a video that the library lacks")),
        str(workspace.save("card/new.jpg", make_textured_image(3))),
        str(workspace.save("card/new.AAE", b"edits")),
    ]
    result = run_cli("lookup", "photos.db", "card", "--new")
    assert sorted(result.stdout.splitlines()) == sorted(expected)
    assert "Worth importing: 3 of 5." in result.stderr
    assert workspace.collection.new_files("card/live.MOV") == ["card/live.MOV", "card/live.jpg"]


@pytest.mark.parametrize(
    ("arguments", "expected_count"), [(["lib"], 2), (["lib/DCIM/100"], 1), (["lib/DCIM/100/a.jpg", "lib/DCIM/101"], 2)]
)
def test_file_on_an_ingested_card_does_not_count_as_stored_copy(workspace, arguments, expected_count):
    workspace.save("lib/DCIM/100/a.jpg", make_textured_image(1))
    workspace.save("lib/DCIM/101/a.jpg", make_textured_image(1))
    workspace.ingest()
    assert len(workspace.collection.new_files(*arguments)) == expected_count


def test_stored_file_is_omitted_from_card_on_another_file_system(workspace, other_file_system):
    workspace.save(other_file_system / "a.jpg", workspace.save("lib/a.jpg", make_textured_image(1)).read_bytes())
    workspace.ingest()
    assert workspace.collection.new_files(other_file_system) == []


def test_bundle_member_and_symlink_target_are_listed(workspace):
    content = workspace.save("lib/a.jpg", make_textured_image(1)).read_bytes()
    workspace.ingest()
    expected = [str(workspace.save(f"card/{name}", content)) for name in ("target.jpg", "Letter.rtfd/a.jpg")]
    os.symlink("target.jpg", "card/link")
    assert workspace.collection.new_files("card") == expected


def test_files_in_skipped_directories_are_listed_or_counted(workspace, run_cli):
    workspace.save("lib/a.jpg", make_textured_image(1))
    workspace.ingest()
    for name in ".picasaoriginals/b.jpg", ".Trashes/501/c.jpg", ".thumbnails/d.png":
        workspace.save(f"card/{name}", make_textured_image(2))
    result = run_cli("lookup", "photos.db", "card", "--new")
    assert result.stdout == "card/.picasaoriginals/b.jpg\n"
    assert all(count in result.stderr for count in (".jpg (1)", ".png (1)"))


@pytest.mark.parametrize(
    ("roots", "directory", "expected"),
    [
        (["lib"], "lib/backup/daily.0", ["card/a.jpg"]),
        (["lib", "Backup"], "Backup", ["card/a.jpg"]),
        (["Backup/photos"], "Backup/photos", []),
    ],
)
def test_photo_that_is_stored_only_in_a_copy_of_the_library_is_listed(workspace, roots, directory, expected):
    workspace.save(f"{roots[0]}/other.jpg", make_textured_image(2))
    workspace.save(f"{directory}/a.jpg", workspace.save("card/a.jpg", make_textured_image(1)).read_bytes())
    workspace.collection.ingest(*roots)
    assert workspace.collection.new_files("card") == expected


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU cp")
def test_documented_import_command_copies_a_card_with_read_only_directories(workspace, run_cli):
    (command,) = re.findall(r"(xargs .*) &&", (Path(__file__).parents[2] / "docs/lookup.md").read_text())
    workspace.save("lib/a.jpg", make_textured_image(1))
    workspace.ingest()
    paths = [
        workspace.save(f"card/100/{name}", make_textured_image(seed)).absolute()
        for seed, name in enumerate(["a.jpg", "b.jpg"], 2)
    ]
    os.chmod("card/100", 0o555)
    listing = run_cli("lookup", "photos.db", os.path.abspath("card"), "--new", "-0").stdout_bytes

    subprocess.run(["sh", "-c", f"destination=lib; {command}"], input=listing, check=True)

    copies = [Path(f"lib/{path}") for path in paths]
    assert [copy.read_bytes() for copy in copies] == [path.read_bytes() for path in paths]
    assert copies[0].parent.stat().st_mode & stat.S_IWUSR
