"""The result types of `lookup`."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sqlcbir.matching.match_kind import MatchKind
from sqlcbir.results import NotebookList, RecordFields, format_timecode

PixelRegion = tuple[int, int, int, int]
NormalizedOutline = tuple[tuple[float, float], ...]
VIDEO_FIELDS = "video", "seconds"


@dataclass(frozen=True, slots=True)
class LookupMatch(RecordFields):
    """A stored image that shows the same photo or scene as the query."""

    id: int
    path: str
    """The stored path: relative to the database's directory, or the name passed to `Collection.add`."""
    kind: MatchKind
    score: float
    orientation: str
    """The rotation or flip that aligns the query with the stored image."""
    region: PixelRegion | None
    """The overlap as (x, y, width, height) in the stored image's upright pixels, or None if its size is unknown."""
    query_region: PixelRegion | None
    outline: NormalizedOutline = field(repr=False)
    """The corners of the overlap, which need not be axis-aligned, as fractions of the image's width and height."""
    query_outline: NormalizedOutline = field(repr=False)
    file_status: str | None = None
    """Either "missing", "offline", "excluded" or "changed", or None if the file is as it was at ingest."""
    video: str | None = None
    """For a video: the path of its file. `id` and `path` are those of the stored frame that is nearest in time."""
    seconds: float | None = None
    """For a video: the time of the matching frame."""

    @property
    def location(self) -> str:
        """The path, or for a video its path and the time, as in "clip.mp4 at 1:23"."""
        return self.path if self.video is None else f"{self.video} at {format_timecode(self.seconds or 0)}"

    @property
    def is_inferior_to_query(self) -> bool:
        """True if the stored image covers under 90% of the query, or has under 80% of its pixels in the overlap."""
        x_values, y_values = zip(*self.query_outline, strict=True)
        is_partial = (max(x_values) - min(x_values)) * (max(y_values) - min(y_values)) < 0.9
        stored_area, query_area = (
            region[2] * region[3] if region else 0 for region in (self.region, self.query_region)
        )
        return is_partial or 0 < stored_area < 0.8 * query_area

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON fields of the match. `file_status`, `video` and `seconds` are omitted if they are None."""
        fields = {name: getattr(self, name) for name in LOOKUP_MATCH_FIELDS + VIDEO_FIELDS * bool(self.video)}
        return {
            name: value for name, value in fields.items() if value or name != "file_status"
        } | self.get_record_fields()

    def format_cells(self) -> dict[str, Any]:
        """Return the fields of `as_dict` as table cells, with each region formatted as "X,Y,W,H"."""
        fields = self.as_dict().items()
        return {name: ",".join(map(str, value)) if isinstance(value, tuple) else value for name, value in fields}


LOOKUP_MATCH_FIELDS = tuple(
    name for name in LookupMatch.__slots__ if not name.endswith("outline") and name not in VIDEO_FIELDS
)


class LookupResult(NotebookList[LookupMatch]):
    """The matches of one query, ordered by kind and then by descending score."""

    unchecked: int = 0
    """The number of stored images that could not be checked for crops and edits."""

    @property
    def has_photo(self) -> bool:
        """True if a match is the same photo, and not only another shot of its scene."""
        return any(match.kind != "shot" for match in self)

    @property
    def has_file(self) -> bool:
        """True if a match is the same photo, and its file is as it was at ingest. A video does not count."""
        return bool(self._get_available_matches())

    @property
    def caveat(self) -> str:
        """A clause that says why to keep the query although the photo is stored, or "" if there is no reason."""
        if self.has_file:
            return (
                "your image is larger, or shows more"
                if all(match.is_inferior_to_query for match in self._get_available_matches())
                else ""
            )
        if statuses := {str(match.file_status) for match in self if match.kind != "shot" and not match.video}:
            return f"its file is {' or '.join(sorted(statuses))}"
        return "only as a frame of a video" if self.has_photo else ""

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON fields of the result. `unchecked` is omitted if it is 0."""
        matches = {"matches": [match.as_dict() for match in self]}
        return {**matches, "unchecked": self.unchecked} if self.unchecked else matches

    def _get_available_matches(self) -> list[LookupMatch]:
        """Return the matches, other than shots and videos, whose files are as they were at ingest."""
        return [
            match
            for match in self
            if match.kind != "shot" and not match.video and match.file_status in (None, "excluded")
        ]


class FileLookupResult(NamedTuple):
    """The result for one query of a batch: its `matches`, or the `error` message if it could not be read."""

    query: str | int  # A path that opens from the working directory, or a stored image's id.
    matches: LookupResult
    error: str | None = None

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON fields of the result. `error` is omitted if there is none."""
        return {"query": self.query, **self.matches.as_dict(), **({"error": self.error} if self.error else {})}


def format_unchecked_warning(unchecked_count: int) -> str:
    """Return the warning that `unchecked_count` stored images could not be checked for crops and edits."""
    return (
        f"Stored images that could not be checked for crops and edits: {unchecked_count:,}. Run `sqlcbir ingest DB` "
        "to index them from their thumbnails. For those that have none, and for long images, ingest their directories."
    )
