"""The types that describe an image to be written to the database."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, cast

from sqlcbir.filesystem.file_state import FileStat

# Why a stored file is not available at its path.
FileStatus = Literal["missing", "offline", "excluded", "trashed"]


class ImageAttributes(NamedTuple):
    """The data stored for an image besides its features. All are unset if the caller supplied only features."""

    rows: dict[str, Sequence[tuple[object, ...]]]  # The `ExtractedRows` of all extractors that ran.
    width: int | None = None
    height: int | None = None
    hash: bytes | None = None
    taken_at: str | None = None

    def get_blob(self, table: str) -> bytes | None:
        """Return the value in `rows` for `table`, which has one blob column, or None if it has no row."""
        return cast(bytes, self.rows[table][0][0]) if table in self.rows else None


class ImageRecord(NamedTuple):
    """Everything that is written for one image."""

    file_stat: FileStat
    attributes: ImageAttributes
    features: bytes
