"""Formats a photo's metadata for its page."""

from typing import Any, NamedTuple

from sqlcbir.store.database import Database, Row
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import fetch_compatible_rows

_COLUMN_COUNT = 18
_NEARBY_RADIUS_KM = 1


class MetadataValue(NamedTuple):
    """Text for the page, and the URL arguments of the gallery filter that it links to, if any."""

    text: str
    filter_args: dict[str, str] | None = None


def read_photo_metadata(database: Database, image_id: int) -> dict[str, list[MetadataValue]]:
    """Return the values of `image_id` by label, without the labels that have none. `LocationGuard` masks the rest."""
    rows = fetch_compatible_rows(database, load_query("datasette", "select_metadata"), (image_id,))
    row: Row = rows[0] if rows else (None,) * _COLUMN_COUNT
    title, caption, creator, rating, make, model, lens, *numbers, city, state, country = row
    *exposure, latitude, longitude, altitude = (value if isinstance(value, int | float) else None for value in numbers)
    keywords = fetch_compatible_rows(database, load_query("datasette", "select_keywords"), (image_id,))
    position = "" if None in (latitude, longitude) else f"{latitude:.5f}, {longitude:.5f}"
    values = {
        "Title": [MetadataValue(title)],
        "Caption": [MetadataValue(caption)],
        "Creator": [MetadataValue(creator)],
        "Rating": [MetadataValue(_format_rating(rating))],
        "Keywords": [MetadataValue(text, {"match": text}) for kind, text in keywords if kind != "person"],
        "People": [MetadataValue(text, {"match": text}) for kind, text in keywords if kind == "person"],
        "Camera": [MetadataValue(_format_camera(make or "", model or ""), model and {"camera": model})],
        "Lens": [MetadataValue(lens)],
        "Exposure": [MetadataValue(text) for text in _format_exposure(*exposure)],
        "Place": [MetadataValue(name, {"place": name}) for name in dict.fromkeys((city, state, country))],
        "Position": [MetadataValue(position, {"near": f"{position}, {_NEARBY_RADIUS_KM} km"})],
        "Altitude": [MetadataValue(f"{altitude:,.0f} m")] if altitude is not None else [],
    }
    return {label: shown for label, entries in values.items() if (shown := [entry for entry in entries if entry.text])}


def _format_rating(rating: Any) -> str:
    if rating in range(1, 6):
        return ("★" * int(rating)).ljust(5, "☆")
    return "Rejected" if rating == -1 else ""


def _format_camera(make: str, model: str) -> str:
    """Join `make` and `model`, unless `model` already starts with the brand, as in "NIKON D70"."""
    return model if model.casefold().startswith(make.partition(" ")[0].casefold()) else f"{make} {model}".strip()


def _format_exposure(
    focal_length: float | None,
    focal_length_35mm: float | None,
    f_number: float | None,
    seconds: float | None,
    iso: float | None,
) -> list[str]:
    return [
        f"{focal_length:.4g} mm" if focal_length else "",
        f"{focal_length_35mm:.4g} mm equivalent" if focal_length_35mm and focal_length_35mm != focal_length else "",
        f"f/{f_number:.3g}" if f_number else "",
        "" if not seconds else f"1/{1 / seconds:.0f} s" if seconds <= 0.25 else f"{seconds:.4g} s",
        f"ISO {iso:.0f}" if iso else "",
    ]
