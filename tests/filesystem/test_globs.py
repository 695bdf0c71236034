"""The matching rules of `--prefer`. Those of `--exclude` are tested through ingest."""

import pytest

from sqlcbir.filesystem.globs import PreferenceGlob


@pytest.mark.parametrize(
    ("pattern", "stored_path", "expected"),
    [
        ("originals", "2019/originals/raw/a.jpg", True),
        ("originals", "my originals/a.jpg", False),
        ("STRASSE/*.JPG", "Straße/june/a.jpg", True),
        ("caf\u00e9", "cafe\u0301/a.jpg", True),
        ("Trip [2019]", "Trip [2019]/a.jpg", True),
        ("201[89]", "2019/a.jpg", True),
        ("*/*.jpg", "a.jpg", False),
        ("/library/originals", "originals/a.jpg", True),
        ("/library/originals", "mirror/library/originals/a.jpg", False),
    ],
)
def test_preference_glob_matches_a_suffix_or_an_absolute_path(tmp_path, monkeypatch, pattern, stored_path, expected):
    monkeypatch.chdir(tmp_path)
    assert PreferenceGlob(pattern, "/library").matches(stored_path) == expected
