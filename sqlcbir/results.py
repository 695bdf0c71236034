"""The result types of `info` and `train`, and the base types and formatting of the other results."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypedDict

from sqlcbir.errors import CbirError

RECORD_FIELDS = "table", "key", "title"


@dataclass(frozen=True, slots=True, kw_only=True)
class RecordFields:
    """The fields that identify an image's record. They are None unless the image comes from a linked table."""

    table: str | None = None
    key: Any = None
    """The value of the key column, or a list of values for a composite key."""
    title: Any = None

    def get_record_fields(self) -> dict[str, Any]:
        """Return `table`, `key` and `title` as a dict, which is empty for an image without a record."""
        return {name: getattr(self, name) for name in RECORD_FIELDS} if self.table else {}


class NotebookList[Item](list[Item]):
    """A list of results that a notebook displays as images. `render_html` returns the HTML."""

    render_html: Callable[[Any], str] | None = None

    def _repr_html_(self) -> str | None:
        with suppress(CbirError):  # Its connection may have been closed.
            return self.render_html(self) if self.render_html else None
        return None

    def __getstate__(self) -> dict[str, Any]:
        """Omit `render_html` from copies and pickles, because it refers to the connection."""
        return {name: value for name, value in vars(self).items() if name != "render_html"}


class TableInfo(TypedDict):
    """An image column of a linked table."""

    table: str
    column: str
    key: list[str]  # The names of the key columns.
    title: str | None  # The name of the title column.
    link: str  # The name of the link table.


class CollectionInfo(TypedDict):
    """The result of `Collection.info`."""

    format: int
    images: int
    thumbnails: int
    keypoints: int
    quality: int
    metadata: int
    strips: int  # Only long images have a strip and tiles.
    tiles: int
    videos: int
    failures: int
    codebook_size: int
    codebook_bins: int | None
    subject: str | None  # The name of the channel's model, or None if the channel is not enabled.
    text: str | None
    directories: list[str]  # The ingested directories, which an ingest without paths rescans.
    tables: list[TableInfo]
    vectors: dict[str, int]  # The dimension of each custom channel.
    missing: int  # This and the following are the image counts by `file_status`.
    offline: int
    excluded: int
    trashed: int


class CodebookInfo(TypedDict):
    """The result of `Collection.train`: the counts of histogram bins, codewords and images."""

    bins: int
    size: int
    images: int


def format_key(key: object) -> str:
    """Format a record's `key` for display: values separated by commas, and blobs in hex."""
    values = key if isinstance(key, list | tuple) else [key]
    return ",".join(value.hex() if isinstance(value, bytes) else str(value) for value in values)


def format_timecode(seconds: float) -> str:
    """Return a time in a video as M:SS, or H:MM:SS from one hour. Fractions of a second are dropped."""
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def format_record_caption(table: str, key: object, title: object) -> str:
    """Return the caption "TITLE (TABLE KEY)", or "TABLE KEY" if `title` is empty."""
    name = f"{table} {format_key(key)}"
    return name if title in (None, "") else f"{title} ({name})"
