"""Maps XMP properties to the fields of `PhotoMetadata`."""

import re
from collections.abc import Iterator

from sqlcbir.metadata import values
from sqlcbir.metadata.record import MetadataSource, PhotoMetadata
from sqlcbir.metadata.xmp import XmpStruct

# The hierarchical keywords of Lightroom, digiKam, Windows and Media Pro, with their separators.
_HIERARCHY_SEPARATORS = {"hierarchicalsubject": "|", "tagslist": "/", "lastkeywordxmp": "/", "catalogsets": "|"}
_MAX_HIERARCHY_DEPTH = 20
_LOCATION_FIELDS = ("sublocation", "city", "provincestate", "countryname", "countrycode", "locationname", "worldregion")
_ANGLE_PART = re.compile(r"[+-]?\d[\d./]*")


def build_xmp_source(xmp: XmpStruct, is_sidecar: bool = False) -> MetadataSource:
    """Return the statements of `xmp`."""

    def get_text(*names: str) -> str | None:
        return values.clean_text(xmp.get_text(*names))

    def get_number(name: str) -> float:
        return values.parse_number(xmp.get_text(name) or None)

    def get_place(location_field: str, legacy_name: str) -> str | None:
        shown_names = values.clean_texts(location.get_text(location_field) for location in shown_locations)
        return shown_names[0] if shown_names else get_text(legacy_name)

    shown_locations = xmp.get_structs("locationshown")
    latitude, longitude = values.validate_coordinates(_parse_angle(xmp, "latitude"), _parse_angle(xmp, "longitude"))
    keyword_paths = tuple(dict.fromkeys(filter(None, _iterate_keyword_paths(xmp))))
    fields = PhotoMetadata(
        make=get_text("tiff:make"),
        model=get_text("tiff:model"),
        lens=get_text("lensmodel", "aux:lens"),
        focal_length=values.select_positive(get_number("exif:focallength")),
        focal_length_35mm=values.select_positive(get_number("exif:focallengthin35mmfilm")),
        f_number=values.select_positive(get_number("exif:fnumber")),
        exposure_time=values.select_positive(get_number("exif:exposuretime")),
        iso=values.select_iso(get_number("isospeedratings"), get_number("photographicsensitivity")),
        latitude=latitude,
        longitude=longitude,
        altitude=values.validate_altitude(get_number("exif:gpsaltitude"), get_number("exif:gpsaltituderef") == 1),
        rating=values.validate_rating(get_number("xmp:rating")),
        title=get_text("dc:title"),
        caption=values.clean_text(xmp.get_text("dc:description"), values.MAX_CAPTION_LENGTH),
        creator=values.join_names(xmp.get_texts("dc:creator")),
        city=get_place("city", "photoshop:city"),
        state=get_place("provincestate", "photoshop:state"),
        country=get_place("countryname", "photoshop:country"),
        keywords=values.clean_texts(xmp.get_texts("dc:subject") or (path[-1] for path in keyword_paths)),
        people=values.clean_texts(_iterate_people(xmp)),
        keyword_paths=keyword_paths,
    )
    place_names = xmp.get_texts("location", "countrycode", "photoshop:city", "photoshop:state", "photoshop:country")
    for location in shown_locations + xmp.get_structs("locationcreated"):
        place_names += location.get_texts(*_LOCATION_FIELDS)
    # In a file, exif:DateTimeOriginal is a legacy copy. In a sidecar, it is the property that date editors write.
    capture_names = ("datetimeoriginal", "datecreated") if is_sidecar else ("datecreated", "datetimeoriginal")
    digitization_names = ("datetimedigitized", "createdate") if is_sidecar else ("createdate", "datetimedigitized")
    comment = xmp.get_text("tiff:imagedescription", "exif:usercomment")
    return MetadataSource(
        fields,
        capture_times=values.clean_texts(xmp.get_texts(*capture_names)),
        digitization_times=values.clean_texts(xmp.get_texts(*digitization_names)),
        place_names=values.clean_texts(place_names),
        fallback_caption=values.clean_text(comment, values.MAX_CAPTION_LENGTH),
    )


def _parse_angle(xmp: XmpStruct, axis: str) -> float:
    """Return the degrees of `axis`. The standard forms are "43,28.05N" and "43,28,3N", and some write "-43.4675"."""
    text = values.clean_text(xmp.get_text(f"exif:gps{axis}")) or ""
    hemisphere = "S" if text.startswith("-") else text[-1:] if text[-1:].isalpha() else xmp.get_text(f"gps{axis}ref")
    return values.convert_to_degrees((abs(values.parse_number(part)) for part in _ANGLE_PART.findall(text)), hemisphere)


def _iterate_people(xmp: XmpStruct) -> Iterator[str]:
    """Yield the names in the face regions of MWG, ACDSee and Microsoft, and in IPTC's and Media Pro's lists."""
    for regions in xmp.get_structs("regions", "regioninfo"):
        for region in regions.get_structs("regionlist", "regions"):
            if region.get_text("type").lower() in ("face", ""):
                yield region.get_text("name", "persondisplayname")
    yield from xmp.get_texts("personinimage", "mediapro:people")
    for person in xmp.get_structs("personinimagewdetails"):
        yield person.get_text("personname")


def _iterate_keyword_paths(xmp: XmpStruct) -> Iterator[tuple[str, ...]]:
    for name, separator in _HIERARCHY_SEPARATORS.items():
        for text in xmp.get_texts(name):
            yield values.clean_texts(text.split(separator))
    for keywords in xmp.get_structs("mwg-kw:keywords"):
        for root in keywords.get_structs("hierarchy"):
            yield from _iterate_subtree_paths(root, ())


def _iterate_subtree_paths(node: XmpStruct, ancestors: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yield the path to each leaf below the MWG keyword `node`."""
    path = (*ancestors, node.get_text("keyword"))
    if len(path) < _MAX_HIERARCHY_DEPTH and (children := node.get_structs("children")):
        for child in children:
            yield from _iterate_subtree_paths(child, path)
    else:
        yield values.clean_texts(path)
