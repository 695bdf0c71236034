import os
import shlex
from pathlib import Path

import pytest

from sqlcbir.errors import OptionError
from tests.support.ingest_fixtures import write_file

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")


@pytest.mark.parametrize(
    ("glob", "expected_excluded"),
    [
        ("*.png", {"b.png", "raw/d.png"}),
        ("raw", {"raw/c", "raw/d.png", "trip/raw/e"}),
        ("raw/", {"raw/c", "raw/d.png", "trip/raw/e"}),
        ("**/raw/**", {"raw/c", "raw/d.png", "trip/raw/e"}),
        ("trip/raw/*", {"trip/raw/e"}),
        ("photos/raw/*", {"raw/c", "raw/d.png"}),
        ("./photos/a.jpg", {"a"}),
        ("*home*", set()),
    ],
)
def test_exclude_glob_matches_path_suffixes(library, monkeypatch, glob, expected_excluded):
    names = ["a.jpg", "b.png", "raw/c.jpg", "raw/d.png", "trip/raw/e.jpg", "straw/f.jpg"]
    for seed, name in enumerate(names):
        write_file(library.photo_directory / name, seed)
    monkeypatch.chdir(library.base_directory)
    library.ingest("photos", exclude=glob)
    assert {name.removesuffix(".jpg") for name in names} - library.get_ids().keys() == expected_excluded


@pytest.mark.parametrize(
    ("glob", "expected_excluded"),
    [
        ("Trip [2019]", {"Trip [2019]/a"}),
        ("photos/Trip [2019]/", {"Trip [2019]/a"}),
        ("*[2019]*", {"Trip [2019]/a"}),
        ("Trip [1-3]", {"Trip 2/b"}),
        ("priv\u00e9", {"prive\u0301/c"}),
        ("cafe\u0301", {"caf\u00e9/d"}),
        ("~/photos/Trip 2", {"Trip 2/b"}),
    ],
)
def test_exclude_handles_brackets_unicode_and_tilde(library, monkeypatch, caplog, glob, expected_excluded):
    names = {"Trip [2019]/a": 1, "Trip 2/b": 2, "prive\u0301/c": 3, "caf\u00e9/d": 4}
    library.write_images(**names)
    monkeypatch.chdir(library.base_directory)
    monkeypatch.setenv("HOME", str(library.base_directory))
    library.ingest(exclude=glob)
    assert (names.keys() - library.get_ids().keys(), caplog.text) == (expected_excluded, "")


@posix_only
@pytest.mark.parametrize("parent_name", ["photos", "elsewhere"])
@pytest.mark.parametrize(
    ("link", "target"),
    [("link", "private"), ("link", "private/deep"), ("link.jpg", "private/deep/a.jpg"), ("link", "")],
)
def test_symlink_into_excluded_directory_is_excluded(library, parent_name, link, target):
    library.write_images(public=1)
    write_file(library.base_directory / parent_name / "private/deep/a.jpg", 2)
    (library.photo_directory / link).symlink_to(library.base_directory / parent_name / target)
    library.ingest()
    assert library.ingest(exclude="private")["excluded_but_stored"] == 1
    assert library.collection.remove(where="file_status = 'excluded'") == 1
    library.ingest(exclude="private")
    assert library.get_ids().keys() == {"public"}


@posix_only
def test_glob_matches_path_through_symlink(library):
    write_file(library.base_directory / "disk/raw/a.jpg", 1)
    (library.photo_directory / "trip").symlink_to(library.base_directory / "disk")
    assert library.ingest(exclude="trip/raw") == {"excluded": 1}


@posix_only
@pytest.mark.parametrize(
    ("shell_glob", "glob"),
    [
        ("photos", "private"),
        ("photos/*", "private"),
        ("photos/*/*", "private"),
        ("photos/*/*/*.jpg", "private"),
        ("photos/*", "2020/private/*"),
    ],
)
def test_exclusion_applies_to_symlinks_and_shell_expanded_paths(library, monkeypatch, shell_glob, glob):
    write_file(library.base_directory / "vault/a.jpg", 1)
    library.write_images(**{"2019/open/b": 2})
    (library.photo_directory / "2020").mkdir()
    (library.photo_directory / "2020/private").symlink_to("../../vault")
    (library.photo_directory / "2019/open/favourite.jpg").symlink_to("../../2020/private/a.jpg")
    (library.photo_directory / "2019/recent").symlink_to("../2020/private")
    monkeypatch.chdir(library.base_directory)
    library.ingest(*Path().glob(shell_glob), exclude=glob)
    assert library.get_ids().keys() == {"2019/open/b"}


def test_unmatched_glob_warns_and_suggested_command_removes_excluded_rows(library, run_cli):
    library.write_images(**{"private/a": 1, "private/bad": b"junk", "b": 2})
    library.ingest()
    result = run_cli(
        "ingest", library.database_path, library.photo_directory, "--exclude", "private", "--exclude", "privte"
    )
    assert result.stderr == "Nothing matched the exclusion 'privte'. Check its spelling.\n"
    run_cli(*shlex.split(result.stdout.partition("To drop them: sqlcbir")[2]))
    assert library.get_ids().keys() == {"b"}
    assert b"private/" not in library.database_path.read_bytes()


@pytest.mark.parametrize("glob", ["", [3], None, b"a"])
def test_invalid_glob_raises_option_error(library, glob):
    with pytest.raises(OptionError, match="a name or a glob"):
        library.ingest(exclude=glob)
