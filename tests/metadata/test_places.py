import pytest

from sqlcbir.metadata import places
from sqlcbir.metadata.record import PhotoMetadata

needs_geocoder = pytest.mark.skipif(not places.is_geocoder_installed(), reason="needs the places extra")


def get_place_names(latitude, longitude, **stored_names):
    metadata = places.fill_places(PhotoMetadata(latitude=latitude, longitude=longitude, **stored_names))
    return metadata.city, metadata.state, metadata.country


@needs_geocoder
@pytest.mark.parametrize(
    ("coordinates", "expected"),
    [
        ((43.467, 11.883), ("Arezzo", "Tuscany", "Italy")),
        ((38.73, -109.59), ("Moab", "Utah", "United States")),
        ((48.8584, 2.2945), ("Paris", "Île-de-France", "France")),  # The nearest town centre is that of a suburb.
        ((40.744, -74.03), ("Hoboken", "New Jersey", "United States")),
        ((44.46, -110.83), (None, None, "United States")),  # In Wyoming, but nearest to a town in Montana.
        ((30, -40), (None, None, None)),
        ((-90, 180), (None, None, None)),
    ],
)
def test_place_names_are_filled_from_coordinates(capfd, coordinates, expected):
    assert get_place_names(*coordinates) == expected
    assert capfd.readouterr() == ("", "")


@needs_geocoder
def test_town_across_the_antimeridian_is_found():
    assert get_place_names(-16.8, -179.99)[2] == "Fiji"


@needs_geocoder
@pytest.mark.parametrize(
    ("stored_names", "expected"),
    [
        ({"city": "MOAB"}, ("MOAB", "Utah", "United States")),
        ({"country": "USA"}, ("Moab", "Utah", "USA")),
        ({"city": "Paris"}, ("Paris", None, None)),
        ({"state": "Nevada"}, (None, "Nevada", None)),
    ],
)
def test_only_names_that_agree_with_the_stored_ones_are_filled(stored_names, expected):
    assert get_place_names(38.573, -109.55, **stored_names) == expected


@needs_geocoder
def test_keywords_that_repeat_the_place_at_the_coordinates_become_private():
    keywords = ("tuscany 2008", "Arezzo", "Ana", "tree")
    metadata = PhotoMetadata(
        latitude=43.467, longitude=11.883, city="Rome", keywords=keywords, private_keywords=frozenset({"Ana"})
    )
    assert places.fill_places(metadata).private_keywords == set(keywords) - {"tree"}


def test_nothing_is_filled_without_the_extra(monkeypatch):
    monkeypatch.setattr(places, "is_geocoder_installed", lambda: False)
    assert get_place_names(43.467, 11.883) == (None, None, None)
