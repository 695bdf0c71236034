"""The facts that a photo's EXIF, IPTC, XMP and sidecars state about it."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class PhotoMetadata:
    """The fields up to `country` are the columns of `cbir_metadata`. Text is never empty, and numbers are finite."""

    make: str | None = None
    model: str | None = None
    lens: str | None = None
    focal_length: float | None = None  # In millimetres.
    focal_length_35mm: float | None = None
    f_number: float | None = None
    exposure_time: float | None = None  # In seconds.
    iso: int | None = None
    utc_offset: str | None = None  # Of `captured_at`, such as "+02:00".
    latitude: float | None = None  # In degrees, negative to the south. It is None exactly if `longitude` is.
    longitude: float | None = None
    altitude: float | None = None  # In metres above sea level.
    rating: int | None = None  # 0 to 5, or -1 for a rejected photo.
    title: str | None = None
    caption: str | None = None
    creator: str | None = None
    city: str | None = None
    state: str | None = None
    country: str | None = None
    keywords: tuple[str, ...] = ()  # Without duplicates, like `people`.
    people: tuple[str, ...] = ()
    private_keywords: frozenset[str] = frozenset()  # Those of `keywords` that repeat a person or a place.
    # The hierarchical keywords, root first, from which `private_keywords` is derived again if a place is added.
    keyword_paths: tuple[tuple[str, ...], ...] = field(default=(), compare=False, repr=False)
    captured_at: str | None = None  # "YYYY-MM-DD HH:MM:SS" of the exposure, else of the scan. Sidecars are applied.
    modified_at: str | None = None  # The time at which the file was last saved, from its EXIF.

    @property
    def taken_at(self) -> str | None:
        return self.captured_at or self.modified_at


class MetadataSource(NamedTuple):
    """The statements of one EXIF, IPTC or XMP block, or of one sidecar. It can be pickled."""

    fields: PhotoMetadata = PhotoMetadata()  # Without `utc_offset`, `private_keywords` and `captured_at`.
    capture_times: tuple[str, ...] = ()  # Unvalidated and possibly partial, with any UTC offset, best first.
    digitization_times: tuple[str, ...] = ()
    place_names: tuple[str, ...] = ()  # Besides those in `fields`, such as a sublocation.
    fallback_caption: str | None = None  # A comment, which is the caption only if no source has one.
