import pytest

from sqlcbir.metadata.privacy import PrivateNames, find_private_keywords
from sqlcbir.metadata.reader import read_photo_metadata
from tests.metadata.metadata_files import build_bag, build_jpeg, build_packet, read_with_sidecars

PEOPLE, PLACES = ["José Müller", "田中", "🐻"], ["Tromsø", "Arches National Park, Utah", "United States"]


@pytest.mark.parametrize(
    "keyword",
    [
        *("JOSE MULLER", "Müller, José", "jose's birthday", "#JoseMuller", "jose_2019", "田中さんの誕生日", "🐻"),
        *("tromso", "Trip to Tromsø", "Arches", "utah2020", "USA"),
        *("geo:lat=43.4", "foursquare:venue=4b0", "43.4670, 11.8830", "Family|Bo", "person:Bo", "Orte/Zuhause"),
    ],
)
def test_keyword_that_repeats_a_person_or_place_is_private(keyword):
    public_keywords = ["sunset", "Josephine", "parking", "Nature|Birds", "people", "f/2.8", "夕日"]
    assert find_private_keywords([keyword, *public_keywords], [], PEOPLE, PLACES) == {keyword}


def test_levels_of_a_private_hierarchy_are_private():
    paths = [("Lieux", "Europe", "Home"), ("Trips", "Tromsø", "Cabin"), ("Nature", "Birds")]
    keywords = [level for path in paths for level in path] + ["at home"]
    assert find_private_keywords(keywords, paths, [], PLACES) == set(keywords) - {"Nature", "Birds"}


def test_all_keywords_are_private_if_there_are_too_many_names_to_compare():
    keywords = [f"keyword {index}" for index in range(1000)]
    assert find_private_keywords(keywords, [], [], [f"x{index}y" for index in range(2000, 4000)]) == set(keywords)


def test_names_in_every_source_count_even_if_overridden(tmp_path):
    keywords = ["Ana", "Bo", "Cy", "Oslo", "Bergen", "Harbour", "Pier", "Di"]
    region = '<rs:Regions rdf:parseType="Resource"><rs:RegionList><rdf:Bag><rdf:li><rdf:Description rs:Name="Ana"/>'
    elements = f"{region}</rdf:li></rdf:Bag></rs:RegionList></rs:Regions>"
    elements += build_bag("lr:hierarchicalSubject", "People|Di")
    content = build_jpeg(xmp=build_packet('core:Location="Harbour"', elements), iptc=[(90, b"Oslo"), (92, b"Pier")])
    assert read_photo_metadata(content).people == ("Ana",)
    sidecar = build_packet('ext:PersonInImage="Bo" photoshop:City="Bergen"', build_bag("dc:subject", *keywords, "boat"))
    metadata, _ = read_with_sidecars(tmp_path, content, sidecar, {"people": [{"name": "Cy"}]})
    assert (metadata.people, metadata.city, metadata.private_keywords) == (("Bo",), "Bergen", set(keywords))


def test_name_from_another_photo_must_match_as_a_whole():
    private_keywords = ["jose", "#JoseMuller", "Marie Curie", "marie", "TROMSO", "USA", "Trips|Miami Beach", "田中"]
    keywords = [*private_keywords, "beach", "green", "Josephine", "united", "?"]
    people, places = [*PEOPLE, "Curie, Marie", "Mark Green"], [*PLACES, "Miami Beach"]
    assert list(filter(PrivateNames(people, places).includes_keyword, keywords)) == private_keywords


def test_name_occurs_in_a_sentence_as_consecutive_words():
    private_texts = [
        "JOSÉ's boat",
        "#josemuller at sea",
        "To Miami Beach!",
        "in the U.S.A.",
        "今日は田中さんと",
        "서울에서",
    ]
    texts = [*private_texts, "Josephine", "Miami has a beach", "Come with us", "中田", ""]
    assert list(filter(PrivateNames(PEOPLE, [*PLACES, "Miami Beach", "서울"]).occurs_in, texts)) == private_texts
