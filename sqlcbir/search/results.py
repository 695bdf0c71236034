"""The results of a search."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from sqlcbir.models.registry import MODEL_CHANNELS
from sqlcbir.results import NotebookList, RecordFields


@dataclass(frozen=True, slots=True)
class Match(RecordFields):
    """One ranked image of a search result."""

    id: int
    path: str
    """Relative to the database's directory, or the name passed to `Collection.add`. For a table row, its file's path.
    """
    score: float
    orientation: str | None = None
    """With `any_orientation`: the rotation or flip of the query that matches this image."""
    distance: float | None = None
    """For the `centroid` method: the centroid distance D."""
    vq_code: int | None = None
    """For the `centroid` method: the VQ cell of this image."""
    channels: dict[str, dict[str, float]] | None = None
    """With `explain`: each channel's "score" and "weight", against the nearest positive example."""
    file_status: str | None = None
    """Set to "missing", "offline" or "excluded" if the last ingest of its directory did not reach its file."""
    video: str | None = None
    """For a frame: the path of its video's file."""
    seconds: float | None = None
    """For a frame: its time from the start of the video."""
    others: dict[str, Any] | None = field(default=None, repr=False)
    """Method-specific columns that are not fields of this class."""

    def as_dict(self) -> dict[str, Any]:
        """Return the fields that are not None, with the table row's fields and any method-specific columns."""
        fields = {name: value for name in Match.__slots__ if (value := getattr(self, name)) is not None}
        extra_columns: dict[str, Any] = fields.pop("others", {})
        return fields | self.get_record_fields() | extra_columns


@dataclass(frozen=True, slots=True)
class ListedImage(RecordFields):
    """One image or video of `Collection.list_images`."""

    id: int
    """For a video, the id of its first frame that passes the filters."""
    path: str
    """As for `Match`. For a video, the path of its file."""
    width: int | None = None
    height: int | None = None
    size: int | None = None
    taken_at: str | None = None
    duration: float | None = None
    """For a video: its length in seconds."""
    file_status: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    """The columns of `cbir_metadata`, and the lists "keywords" and "people"."""

    def as_dict(self) -> dict[str, Any]:
        """Return the fields and the metadata, including those that are None. A record's title replaces the photo's."""
        fields = {name: getattr(self, name) for name in ListedImage.__slots__ if name != "metadata"}
        record_fields = {name: value for name, value in self.get_record_fields().items() if value is not None}
        return fields | self.metadata | record_fields


class Matches(NotebookList[Match]):
    """A list of matches in rank order."""

    left_out: Mapping[str, int] = MappingProxyType({})
    """For each weighted channel, the number of images that were not ranked because they do not have it."""

    @property
    def warning(self) -> str:
        """A warning message that describes `left_out`, or "" if no image was excluded."""
        return format_left_out_warning(self.left_out)


def format_left_out_warning(left_out: Mapping[str, int]) -> str:
    """Return one sentence and its remedy for each channel whose count of unranked images in `left_out` is nonzero."""
    return " ".join(
        f"Left out because they have no {name} channel yet: {count:,}."
        + (
            f" If no ingest is running, `sqlcbir ingest DB DIRECTORY --{name}` adds it."
            if name in MODEL_CHANNELS
            else f" `sqlcbir vectors DB {name} --missing` lists them."
        )
        for name, count in left_out.items()
        if count
    )
