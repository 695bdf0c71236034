"""Reads IPTC-IIM, the binary records in which older editors and news agencies store dates and captions."""

import contextlib
import hashlib
import re
from collections import defaultdict
from dataclasses import replace
from itertools import islice

from sqlcbir.metadata import values
from sqlcbir.metadata.blocks import MetadataBlocks
from sqlcbir.metadata.inventory.photoshop import iterate_datasets
from sqlcbir.metadata.record import MetadataSource, PhotoMetadata

_CHARACTER_SET, _APPLICATION_RECORD = (1, 90), 2
_OBJECT_NAME, _KEYWORDS, _BY_LINE, _CITY, _STATE, _COUNTRY, _CAPTION = 5, 25, 80, 90, 95, 101, 120
_OTHER_PLACES = (27, 92, 100)  # Content Location Name, Sublocation and Country Code.
_DATE_CREATED, _TIME_CREATED, _DIGITAL_CREATION_DATE, _DIGITAL_CREATION_TIME = 55, 60, 62, 63
_MAX_DATASET_COUNT = 100_000
# The lengths in bytes at which conforming writers truncate.
_MAX_FIELD_BYTES = {"title": 64, "caption": 2000, "creator": 32, "city": 32, "state": 32, "country": 64}
_MAX_KEYWORD_BYTES = 64
# An ISO 2022 escape sequence designates a part of ISO 8859 by its final byte.
_DESIGNATION = re.compile(rb"\x1b[-./]([BCDFGHLM])")
_ISO_8859_PARTS = {b"B": 2, b"C": 3, b"D": 4, b"L": 5, b"G": 6, b"F": 7, b"H": 8, b"M": 9}
# The standard has no separators, but some writers add them. A writer that knows no UTC offset writes +0000.
_DATE = re.compile(r"\s*(\d{4})\D?(\d\d)?\D?(\d\d)?")
_TIME = re.compile(r"\s*(\d\d):?(\d\d):?(\d\d)?((?!.00:?00)[+-]\d\d:?\d\d)?")


def build_iptc_source(block: bytes) -> MetadataSource:
    """Return the statements of the IPTC `block`. Datasets after a corrupt one count as absent."""
    datasets = defaultdict[tuple[int, int], list[bytes]](list)
    with contextlib.suppress(ValueError):
        for record, dataset, value, _ in islice(iterate_datasets(block), _MAX_DATASET_COUNT):
            datasets[record, dataset].append(value)
    designation = _DESIGNATION.search(b"".join(datasets[_CHARACTER_SET]))

    def decode_value(value: bytes) -> str:
        if b"\x1b$" in value:
            return value.decode("iso2022_jp_2", "replace")
        if designation:
            return value.decode(f"iso8859-{_ISO_8859_PARTS[designation[1]]}", "replace")
        return values.decode_text(value)

    def get_texts(dataset: int) -> list[str]:
        return [decode_value(value.rstrip(b"\0")) for value in datasets[_APPLICATION_RECORD, dataset]]

    def get_text(dataset: int, max_length: int = values.MAX_TEXT_LENGTH) -> str | None:
        return values.clean_text(next(iter(get_texts(dataset)), None), max_length)

    def get_times(date_dataset: int, time_dataset: int) -> tuple[str, ...]:
        if not (date := _DATE.match(get_text(date_dataset) or "")):
            return ()
        time = _TIME.match(get_text(time_dataset) or "")
        return ("-".join(date.groups("00")) + (f" {':'.join(time.groups('00')[:3])}{time[4] or ''}" if time else ""),)

    fields = PhotoMetadata(
        title=get_text(_OBJECT_NAME),
        caption=get_text(_CAPTION, values.MAX_CAPTION_LENGTH),
        creator=values.join_names(get_texts(_BY_LINE)),
        city=get_text(_CITY),
        state=get_text(_STATE),
        country=get_text(_COUNTRY),
        keywords=values.clean_texts(get_texts(_KEYWORDS)),
    )
    return MetadataSource(
        fields,
        capture_times=get_times(_DATE_CREATED, _TIME_CREATED),
        digitization_times=get_times(_DIGITAL_CREATION_DATE, _DIGITAL_CREATION_TIME),
        place_names=values.clean_texts(text for dataset in _OTHER_PLACES for text in get_texts(dataset)),
    )


def is_newer_than_xmp(blocks: MetadataBlocks) -> bool:
    """Return True if the first IPTC block no longer matches the digest that the XMP's writer stored."""
    return blocks.iptc_digest not in (None, hashlib.md5(blocks.iptc[0], usedforsecurity=False).digest())


def restore_truncated_fields(iptc: PhotoMetadata, xmp: PhotoMetadata) -> PhotoMetadata:
    """Return `iptc`, with each value that is a truncation of its counterpart in `xmp` replaced by that."""

    def is_truncation(prefix: str | None, text: str | None, max_bytes: int) -> bool:
        # Up to three bytes of a split character, or a trailing space, were dropped.
        return bool(prefix and text and text.startswith(prefix) and len(prefix.encode()) >= max_bytes - 3)

    full_keywords = {text.encode()[:_MAX_KEYWORD_BYTES].decode(errors="ignore").strip(): text for text in xmp.keywords}
    return replace(
        iptc,
        keywords=values.clean_texts(full_keywords.get(keyword, keyword) for keyword in iptc.keywords),
        **{
            name: getattr(xmp, name)
            for name, max_bytes in _MAX_FIELD_BYTES.items()
            if is_truncation(getattr(iptc, name), getattr(xmp, name), max_bytes)
        },
    )
