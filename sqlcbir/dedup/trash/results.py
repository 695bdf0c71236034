"""The result types of the trash operations."""

from dataclasses import asdict, dataclass, field

from sqlcbir.filesystem.paths import encode_stored_path
from sqlcbir.store.trash import TrashEntry


@dataclass(frozen=True, slots=True)
class TrashedFile:
    """A file in the trash. Its paths are as stored: relative to the database's directory."""

    id: int
    path: str
    """The path that it had, and to which it is restored."""
    trash_path: str
    size: int | None
    keeper_id: int
    """The image beside which it was spare."""
    keeper_path: str
    trashed_at: str
    """As "YYYY-MM-DD HH:MM:SS", in UTC."""

    @classmethod
    def from_entry(cls, entry: TrashEntry, base: str) -> TrashedFile:
        path, trash_path = (
            encode_stored_path(path, base) for path in (entry.get_original_path(base), entry.get_trash_path(base))
        )
        return cls(entry.image_id, path, trash_path, entry.size, entry.keeper_id, entry.keeper_path, entry.trashed_at)

    def as_dict(self) -> dict[str, object]:
        return asdict(self)


@dataclass(frozen=True, slots=True)
class SkippedFile:
    """A file that an operation left where it was."""

    id: int
    path: str
    reason: str
    """A clause that follows "because"."""


@dataclass
class TrashReport:
    """The result of trashing, restoring or deleting files."""

    files: list[TrashedFile] = field(default_factory=list)
    skipped: list[SkippedFile] = field(default_factory=list)
