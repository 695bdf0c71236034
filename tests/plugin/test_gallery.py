"""Sorting, pagination and filters of the gallery, including concurrent database changes."""

import os
import re
import shutil
import sqlite3
from contextlib import closing
from unicodedata import normalize

import pytest

import sqlcbir
from datasette_sqlcbir.views import gallery
from tests.support.html_parsing import find_link_url, parse_image_paths


@pytest.fixture
def add_images(connection, query_jpeg):
    features = sqlcbir.features(query_jpeg)
    return lambda *paths: sqlcbir.Collection(connection).add(dict.fromkeys(paths, features))


@pytest.mark.parametrize("sort", ["", "newest"])
def test_pagination_is_stable_across_ingests(site, connection, add_images, ids_by_path, monkeypatch, sort):
    expected = parse_image_paths(site.get(sort=sort))
    assert sorted(expected) == sorted(ids_by_path)
    monkeypatch.setattr(gallery, "PAGE_SIZE", 10)
    assert parse_image_paths(site.get(sort=sort, page=10**18)) == expected[20:]
    seen_paths, url = [], f"?sort={sort}"
    while url:
        response = site.get(url)
        seen_paths, url = seen_paths + parse_image_paths(response), find_link_url(response, 'rel="next"')
        # Insert images that sort first, and delete the image that the cursor refers to.
        add_images(*(f"../secret-place/a {len(seen_paths)} {number}.jpg" for number in range(3)))
        connection.execute("UPDATE cbir_images SET taken_at = '2030' WHERE path GLOB '*/a *'")
        connection.execute("DELETE FROM cbir_images WHERE id = ?", (ids_by_path[seen_paths[-1]],))
    assert seen_paths == expected


@pytest.mark.parametrize("start_page", [2, 3])
def test_previous_links_repeat_and_skip_no_image_after_ingest(site, add_images, monkeypatch, start_page):
    monkeypatch.setattr(gallery, "PAGE_SIZE", 10)
    url = find_link_url(site.get(), f'"Page {start_page}"')
    last_path = parse_image_paths(site.get(url))[-1]
    add_images(*(f"../secret-place/a {number}.jpg" for number in range(3)))
    seen_paths = []
    while url:
        response = site.get(url)
        seen_paths, url = parse_image_paths(response) + seen_paths, find_link_url(response, 'rel="prev"')
    assert parse_image_paths(response) == ["a 0.jpg", "a 1.jpg", "a 2.jpg"]
    assert parse_image_paths(site.get(find_link_url(response, 'rel="next"'))) == seen_paths[3:13]
    monkeypatch.setattr(gallery, "PAGE_SIZE", 100)
    all_paths = parse_image_paths(site.get())
    assert seen_paths == all_paths[: all_paths.index(last_path) + 1]


@pytest.mark.parametrize("page", ["", "duplicates", "families", "search", "search.json", "spares.txt"])
def test_unknown_folder_is_an_error_with_a_suggestion(site, page):
    response = site.get(page, folder="Gree")
    assert response.status_code == 400
    assert re.search("no such directory.*Did you mean \\S*green", response.text)


def test_folder_name_at_several_depths_is_ambiguous(site, add_images):
    add_images("../secret-place/red/Deep/a.jpg")
    assert re.search("could be .*blue/deep.* or .*red/Deep", site.get("duplicates", folder="deep").text)


def test_full_path_selects_a_folder_only_where_originals_reveals_it(open_site, tmp_path):
    root = tmp_path.parent / "secret-place"
    for originals, expected_status in (True, 200), ([str(root)], 200), ([str(root / "green")], 400), (False, 400):
        site = open_site(metadata={"plugins": {"sqlcbir": {"originals": originals}}})
        for directory, expected_count in (root / "red", 8), (root, 26):
            response = site.get(folder=str(directory))
            assert response.status_code == expected_status
            assert expected_status == 400 or len(parse_image_paths(response)) == expected_count


def test_tabs_keep_the_filter(site):
    response = site.get(folder="green")
    for label in "Colour families", "Duplicates", "Gallery":
        response = site.get(find_link_url(response, f">{label}<"))
        assert re.search('<code>green</code>|name="folder" value="green"', response.text), label
    assert len(parse_image_paths(response)) == 8


def test_gallery_tab_of_a_photo_returns_to_its_page(site, monkeypatch):
    monkeypatch.setattr(gallery, "PAGE_SIZE", 3)
    gallery_page = site.get(folder="red", sort="newest", page=2)
    photo_page = site.get(find_link_url(gallery_page, "About 3.jpg"))
    assert parse_image_paths(site.get(find_link_url(photo_page, ">Gallery<"))) == [
        "red/4.jpg",
        "red/3.jpg",
        "red/2.jpg",
    ]


def test_review_of_no_images_is_not_an_all_clear(site):
    text = site.get("duplicates", name="absent").text
    assert ("No duplicates" in text, "No image passes" in text) == (False, True)


def test_names_sort_naturally_and_case_insensitively(site, add_images):
    names = ["a.jpg", "a copy.jpg", "B.jpg", "Élan.jpg", "img2.jpg", "IMG10.jpg", "img11/1.jpg", "img11 b.jpg", "z.jpg"]
    add_images(*(f"../secret-place/new/{name}" for name in reversed(names)))
    assert parse_image_paths(site.get(folder="new")) == [f"new/{name}" for name in names]


def test_filters_ignore_case_and_unicode_normalization(site, add_images):
    decomposed_name = normalize("NFD", "café")
    add_images(
        f"../secret-place/{decomposed_name}/{decomposed_name}.jpg",
        "../secret-place/trip /café.png",
        "../secret-place/trip/b.jpg",
    )
    for variant in "café", "CAFÉ", decomposed_name:
        assert parse_image_paths(site.get(folder=variant)) == [f"{decomposed_name}/{decomposed_name}.jpg"]
        assert len(parse_image_paths(site.get(name=variant))) == 2
    assert parse_image_paths(site.get(find_link_url(site.get(), ">trip  <"))) == ["trip /café.png"]
    assert "could be" in site.get(folder="Trip").text


def test_urls_stay_valid_after_ingest_of_another_directory(site, connection, add_images, ids_by_path):
    directory_url, family_url = (
        find_link_url(site.get(), ">red <"),
        find_link_url(site.get(f"image/{ids_by_path['green/1.jpg']}"), "Family"),
    )
    add_images("../elsewhere/red/new.jpg")
    expected = [f"secret-place/red/{number}.jpg" for number in range(8)]
    assert parse_image_paths(site.get(directory_url)) == expected
    add_images("red/newer.jpg")
    connection.execute("UPDATE cbir_images SET vq_code = vq_code + 1")  # Simulate codebook retraining.
    assert parse_image_paths(site.get(directory_url)) == expected
    assert parse_image_paths(site.get(folder="deep", name="0")) == ["secret-place/blue/deep/0.jpg"]
    assert "secret-place/green/1.jpg" in parse_image_paths(site.get(family_url))


def test_directory_list_is_truncated_and_searchable(site, add_images):
    add_images(*(f"../secret-place/day {number}/a.jpg" for number in range(700)))
    assert site.get().text.count('class="cbir-chip"') == 40
    assert "663 more" in site.get().text
    assert site.get("folders.json", q="DAY 69").json()["folders"] == ["day 69", *(f"day 69{n}" for n in range(10))]


@pytest.mark.parametrize(
    ("dates", "expected_message"),
    [(("2023", "2021-05"), "run backwards"), (("2021-13", ""), "not a date"), (("", "1/2/21"), "not a date")],
)
def test_invalid_date_range_shows_error_and_preserves_form(site, dates, expected_message):
    response = site.get(taken_from=dates[0], taken_to=dates[1], sort="newest")
    assert (response.status_code, expected_message in response.text) == (400, True)
    assert tuple(re.findall(r'name="taken_\w+" value="([^"]*)"', response.text)) == dates
    assert find_link_url(response, "Show everything") == "/-/cbir/photos?sort=newest"


def test_gallery_filters_propagate_to_search(site):
    results = site.get(find_link_url(site.get(folder="red", taken_from="2025"), "cbir-image"))
    assert "A filter is on" in results.text
    assert set(parse_image_paths(results)[1:]) == {"red/5.jpg", "red/6.jpg", "red/7.jpg"}


def test_previous_and_next_links_follow_gallery_order(site):
    page = site.get(find_link_url(site.get(folder="red", sort="newest"), "About 6.jpg"))
    assert [
        parse_image_paths(site.get(find_link_url(page, f'rel="{relation}"')))[0] for relation in ("prev", "next")
    ] == [
        "red/7.jpg",
        "red/5.jpg",
    ]


@pytest.mark.parametrize("replace_file", [os.replace, shutil.copyfile])
def test_replaced_database_file_is_detected(open_site, database, tmp_path, replace_file):
    # Give both files the same change counter, which is all that SQLite checks.
    for database_path, name in (shutil.copy(database, tmp_path / "new.db"), "new"), (database, "old"):
        with closing(sqlite3.connect(database_path)) as connection, connection:
            connection.execute("UPDATE cbir_images SET path = replace(path, '/red/', ?)", (f"/{name}/",))
    os.utime(database, (1, 1))
    site = open_site(settings={"num_sql_threads": 1})
    assert "old/0.jpg" in parse_image_paths(site.get())
    replace_file(tmp_path / "new.db", database)
    assert "new/0.jpg" in parse_image_paths(site.get())
    assert "/new/" in site.get("/photos/cbir_images.json").text


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"folder": "blue"}, [f"blue/deep/{number}.jpg" for number in range(8)]),
        ({"folder": "./secret-place//blue/./deep", "name": "1"}, ["blue/deep/1.jpg"]),
        ({"folder": " Blue\\DEEP/", "taken_to": "2021/6"}, ["blue/deep/0.jpg", "blue/deep/1.jpg"]),
        ({"name": "3.JPG"}, ["blue/deep/3.jpg", "green/3.jpg", "red/3.jpg"]),
        ({"name": "green"}, []),
        ({"name": "*"}, []),
        ({"folder": "red", "taken_from": "2022-06-15", "taken_to": "2023-06-15"}, ["red/2.jpg", "red/3.jpg"]),
        ({"folder": "red", "taken_from": "2026", "sort": "newest"}, ["red/7.jpg", "red/6.jpg"]),
        ({"where": "width = 240 -- a comment"}, ["copy.jpg"]),
    ],
)
def test_filters_select_expected_images(site, arguments, expected):
    assert parse_image_paths(site.get(**arguments)) == expected


def test_directories_are_listed_with_image_counts(site):
    chip_pattern = r'class="cbir-chip"[^>]*>(\S+) <small>(\d+)'
    assert re.findall(chip_pattern, site.get().text) == [("blue", "8"), ("green", "8"), ("red", "8")]
    assert re.findall(chip_pattern, site.get(folder="blue").text) == [("deep", "8")]
    assert re.findall(chip_pattern, site.get(taken_from="2026").text) == [("blue", "2"), ("green", "2"), ("red", "2")]


@pytest.mark.parametrize(
    ("stored_prefixes", "expected_names"),
    [
        (("red", "../../media/ann/card", "../home/ann/blue"), ["card", "deep", "red"]),
        (("../../home/ann/red", "../../media/ann/red", "../../mnt/ann/blue"), ["deep", "red", "red (2)"]),
        (("../home/ann/red", "../home/ann/green", "../../media/ann/blue"), ["deep", "green", "red"]),
        (("deep", "D:/ann/green", "/home/ann/blue"), ["deep", "deep (2)", "green"]),
    ],
)
def test_disjoint_roots_are_browsable_without_exposing_parent_paths(
    site, connection, ids_by_path, stored_prefixes, expected_names
):
    connection.execute("DELETE FROM cbir_images WHERE taken_at IS NULL")
    for directory, stored_prefix in zip(("red", "green", "blue"), stored_prefixes, strict=True):
        connection.execute(
            "UPDATE cbir_images SET path = replace(path, ?, ?)", (f"../secret-place/{directory}", stored_prefix)
        )
    root_page = site.get()
    assert not re.search(r"\bann\b|\.\./", root_page.text)
    assert re.findall(r'class="cbir-chip"[^>]*>(.+?) <small>8<', root_page.text) == expected_names
    assert [path for name in expected_names for path in parse_image_paths(site.get(folder=name))] == [
        f"{name}/{number}.jpg" for name in expected_names for number in range(8)
    ]
    assert (
        len(parse_image_paths(site.get(find_link_url(site.get(f"image/{ids_by_path['green/0.jpg']}"), "folder=")))) == 8
    )
