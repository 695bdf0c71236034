import json
import os
import unicodedata

import pytest

from sqlcbir.imaging.formats import is_still_image
from sqlcbir.metadata.sidecar_index import SidecarIndex

PREFIX = "Screenshot_2024-08-31-00-53-48-647_com.example"  # 46 characters.
DECOMPOSED_EDIT = unicodedata.normalize("NFD", "a-modifié.jpg")


def build_index(directory, image_names, titles):
    for name, title in titles.items():
        (directory / name).write_text(json.dumps({"title": title} if title else {}))
    return SidecarIndex(os.path.join(directory, ""), [*image_names, *titles])


def find_owned_names(index, image_name):
    return [os.path.basename(path) for path in index.find_owned(image_name, is_still_image)]


@pytest.mark.parametrize(
    "expected",
    [
        dict.fromkeys(["a.jpg", "a-bearbeitet.jpg", "a-編集済み.jpg", DECOMPOSED_EDIT], "a.jpg.json"),
        {"a.jpg": "a.jpg.json", "a(1).jpg": None, "a-2.jpg": None, "a-edi.jpg": None, "a.png": None},
        {"a.jpg": "a.jpg.json", "a-ha editado.jpg": "a.jpg.json", "a-edited.jpg": "a-edited.jpg.json"},
        {"a.jpg": "a.jpg.json", **dict.fromkeys(["a(1).jpg", "a-edited(1).jpg", "a(1)-edited.jpg"], "a.jpg(1).json")},
        {"a.jpg": "a.jpg.json", "a.JPG": "a.JPG.json", "A.jpg": None},
        {f"{PREFIX[:41]}.jpg": f"{PREFIX[:41]}.jpg..json", f"{PREFIX[:41]}-edite.jpg": f"{PREFIX[:41]}.jpg..json"},
        {f"{PREFIX[:42]}.jpg": f"{PREFIX[:42]}.jpg.json"},
        {f"{PREFIX}s.jpg": f"{PREFIX}.json", f"{PREFIX}s(1).jpg": f"{PREFIX}(1).json", f"{PREFIX}s(2).jpg": None},
        {f"{PREFIX}s.jpg": f"{PREFIX}s.jpg.supplemental-metadata.json"},
        {"a.cr2": "a.xmp", "a.jpg": "a.xmp"},
        {"a.jpg": "a.jpg.xmp", "a.jpg.png": None},
        {"a.jpg": "a.xmp", "A.png": None},
    ],
)
def test_sidecar_is_matched_by_name(tmp_path, expected):
    index = build_index(tmp_path, expected, dict.fromkeys(filter(None, expected.values())))
    assert {name: find_owned_names(index, name) for name in expected} == {
        name: [sidecar_name] if sidecar_name else [] for name, sidecar_name in expected.items()
    }


@pytest.mark.parametrize(
    ("titles", "expected"),
    [
        ({"": "b.jpg", "(1)": "a.jpg"}, {"a.jpg": "(1)", "b.jpg": ""}),
        ({"": "b long.jpg", "(1)": "a long.jpg"}, {"a.jpg": "(1)", "b.jpg": ""}),
        ({"": "a1.jpg", "(1)": "a2.jpg"}, {"a.jpg": "", "a(1).jpg": "(1)"}),
        ({"": "a.png"}, {"a.jpg": None, "a.png": ""}),
        ({"": "b.jpg"}, {"a.jpg": None}),
        ({"": "a(1).jpg"}, {"a(1).jpg": "", "a.jpg": None}),
        ({"": None}, {"a.jpg": None, "b.jpg": None}),
        ({"": "a.jpg", "(1)": "b.jpg", "(2)": "b.jpg"}, {"a.jpg": "", "b.jpg": None, "b(1).jpg": None}),
    ],
)
def test_truncated_sidecar_is_matched_by_title_and_is_a_candidate_for_all(tmp_path, titles, expected):
    titles = {f"{PREFIX}{counter}.json": title and PREFIX + title for counter, title in titles.items()}
    index = build_index(tmp_path, [PREFIX + tail for tail in expected], titles)
    for tail, counter in expected.items():
        assert find_owned_names(index, PREFIX + tail) == ([] if counter is None else [f"{PREFIX}{counter}.json"])
        assert set(map(os.path.basename, index.find_all(PREFIX + tail))) == set(titles)


@pytest.mark.parametrize(("attribute", "expected"), [("", []), ('SidecarForExtension="PNG"', ["a.png"])])
def test_xmp_sidecar_of_two_still_images_needs_a_target_extension(tmp_path, attribute, expected):
    namespace = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
    (tmp_path / "a.xmp").write_text(f'<RDF xmlns="{namespace}"><Description {attribute}/></RDF>')
    index = SidecarIndex(os.path.join(tmp_path, ""), ["a.jpg", "a.png", "a.xmp"])
    assert [name for name in ("a.jpg", "a.png") if find_owned_names(index, name)] == expected
    assert index.find_all("a.jpg") == index.find_all("a.png") == [str(tmp_path / "a.xmp")]
