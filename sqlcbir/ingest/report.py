"""The progress callback and the final report of an ingest."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from sqlcbir.models.registry import MODEL_CHANNELS

if TYPE_CHECKING:
    from sqlcbir.filesystem.walk import SkipCounts

# Called with the stage ("Looking", "Comparing", "Extracting", …), the processed count, and the total count or None.
ProgressCallback = Callable[[str, int, int | None], None]
RescanOutcome = Literal["rescanned", "absent", "unrecognized"]


def ignore_progress(stage: str, done: int, total: int | None) -> None:
    """Do nothing. This is the default progress callback."""


class BackfillCounts(NamedTuple):
    """The row counts of the backfill of one model channel."""

    added: int = 0  # Rows to which the channel was added.
    from_thumbnails: int = 0  # The subset of `added` that used a thumbnail because the file was unavailable.
    missing: int = 0  # Rows that still lack the channel, because they have neither an available file nor a thumbnail.


@dataclass
class IngestReport:
    """The number of files or rows with each outcome of an ingest."""

    added: int = 0
    changed: int = 0
    moved: int = 0
    unchanged: int = 0
    missing: int = 0  # Rows whose files were deleted from the root paths.
    pruned: int = 0  # The subset of `missing` whose rows were deleted.
    offline: int = 0  # Rows in an unreachable or unrecognized directory. They are not pruned.
    failed: int = 0
    excluded: int = 0  # Like `litter`, this counts a skipped directory as one.
    litter: int = 0
    keypoints_added: int = 0  # Rows whose keypoints were computed from their thumbnails.
    metadata_added: int = 0  # Rows from earlier ingests that gained their metadata.
    repaired: int = 0  # Rows that an earlier release decoded wrongly, and whose features were replaced.
    unsupported: Counter[str] = field(default_factory=Counter)  # Images without a decoder, by format.
    not_photos: Counter[str] = field(default_factory=Counter)  # By extension.
    held_back: int = 0  # Files that were not stored, because each has the path of an offline row.
    copies_of_offline: int = 0  # Files that were added although an offline row has the same content.
    excluded_but_stored: int = 0  # Rows from earlier ingests whose files this ingest excluded.
    referenced: int = 0  # Missing rows that were not pruned, because a user's table references them.
    urls: int = 0  # Rows of a linked table that contain a URL, which is not fetched.
    removed_earlier: int = 0  # Files and directories that a rescan skipped, because `remove` took them out.
    videos: int = 0  # Videos that were sampled. In the other counts, a video is one file.
    frames: int = 0  # The frames that were stored for `videos`.
    channels: dict[str, BackfillCounts] = field(default_factory=dict)
    # The next fields are only for the notes of the CLI summary, and are not in `as_dict`.
    excluded_elsewhere: int = 0  # Excluded rows outside the root paths. Counted only if `excluded_but_stored` > 0.
    is_metadata_undecided: bool = False  # True if the database was migrated, and has not been given `metadata`.
    remembered_exclusions: dict[str, list[str]] = field(default_factory=dict)  # Matched globs, by directory.
    directories: dict[str, RescanOutcome] = field(default_factory=dict)  # The stored directories of a rescan.
    rejected_files: list[str] = field(default_factory=list)  # The named files whose type cannot be ingested.

    def add_skip_counts(self, counts: SkipCounts) -> None:
        """Add the `counts` of a completed walk to the fields of the same names."""
        for name, count in vars(counts).items():
            setattr(self, name, getattr(self, name) + count)

    def count_channel(self, name: str, added: int = 0, from_thumbnails: int = 0, missing: int = 0) -> None:
        """Add to the `BackfillCounts` of the model channel `name`."""
        old = self.channels.get(name, BackfillCounts())
        self.channels[name] = BackfillCounts(
            old.added + added, old.from_thumbnails + from_thumbnails, old.missing + missing
        )

    def as_dict(self) -> dict[str, Any]:
        """Return the counts by name. Each model channel adds NAME_added, NAME_from_thumbnails and without_NAME."""
        counts = {
            name: dict(value.most_common()) if isinstance(value, Counter) else value
            for name, value in vars(self).items()
        }
        del (
            counts["excluded_elsewhere"],
            counts["remembered_exclusions"],
            counts["is_metadata_undecided"],
            counts["directories"],
            counts["rejected_files"],
        )
        counts["skipped_directories"] = sum(outcome != "rescanned" for outcome in self.directories.values())
        channel_counts: Any = counts.pop("channels", {})
        for name in MODEL_CHANNELS:
            keys = f"{name}_added", f"{name}_from_thumbnails", f"without_{name}"
            counts.update(zip(keys, channel_counts.get(name, BackfillCounts()), strict=True))
        return counts

    def __getattr__(self, name: str) -> Any:
        """Expose the per-channel keys of `as_dict` as attributes."""
        try:
            return self.as_dict()[name]
        except KeyError:
            raise AttributeError(f"An ingest's report has no count {name!r}.") from None
