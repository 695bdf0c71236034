"""The result types of `duplicates`."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sqlcbir.matching.match_kind import MatchKind
from sqlcbir.results import RecordFields
from sqlcbir.store.trash import KeeperSelection


class SpareEvidence(NamedTuple):
    """The inputs of a decision that a file is spare. Trash operations verify that they are unchanged."""

    content_hash: bytes | None
    keeper_hash: bytes | None
    keeper_selection: KeeperSelection | None
    is_cached: bool = True  # False if this process compared the two files. A cached comparison is untrusted.


@dataclass(frozen=True, slots=True)
class Duplicate(RecordFields):
    """One image of a duplicate group. `kind`, `score` and `orientation` are relative to the image `compared_with`."""

    id: int
    path: str
    """The stored path: relative to the database's directory, or the name passed to `Collection.add`."""
    score: float | None
    width: int | None
    height: int | None
    size: int | None
    orientation: str
    """The rotation or flip that transforms the image `compared_with` into this image."""
    kind: MatchKind | None
    """None for the first member, which has no reference image. `score` is then None too."""
    spare: bool
    """True if its file can be deleted without loss, because the file of `compared_with` is retained."""
    reason: str
    compared_with: int
    """The id of an earlier member of its group. For the first member, it equals `id`."""
    freed: int = field(default=0, repr=False)
    """The bytes that deleting it frees. A hard-linked file counts once, and only if all of its links are spare."""
    is_keeper: bool = field(default=False, repr=False)
    """True if it was selected as the best of its group. A group without a readable file has no keeper."""
    is_stale: bool = field(default=False, repr=False)
    """True if its file is missing, or has changed since it was ingested."""
    evidence: SpareEvidence | None = field(default=None, repr=False, compare=False)

    @property
    def match_description(self) -> str:
        """The kind and orientation, such as "copy, mirrored". It is empty for the first member."""
        if self.kind is None or self.compared_with == self.id:
            return ""
        return self.kind if self.orientation == "upright" else f"{self.kind}, {self.orientation}"

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON fields of the member."""
        return {name: getattr(self, name) for name in DUPLICATE_FIELDS} | self.get_record_fields()


DUPLICATE_FIELDS = tuple(
    name for name in Duplicate.__slots__ if name not in ("freed", "is_keeper", "is_stale", "evidence")
)


def format_spare_summary(members: list[Duplicate]) -> str:
    """Return a sentence with the number of spare files in `members`, and the megabytes that deleting them frees."""
    spare_count, megabytes = sum(member.spare for member in members), sum(member.freed for member in members) / 1e6
    return f"Spare copies: {spare_count:,} ({megabytes:,.1f} MB)."
