"""The result types of `audit`."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlcbir.results import NotebookList, RecordFields


@dataclass(frozen=True, slots=True)
class AuditFinding(RecordFields):
    """One image that one check lists."""

    check: str
    id: int | None
    """None for an unreadable file or a symbolic link, which has no row."""
    path: str
    """The stored path: relative to the database's directory, or the name passed to `Collection.add`."""
    score: float
    """From 0 to 1, and higher is worse. Only the scores of one check are comparable."""
    reason: str
    related_id: int | None = None
    """For a duplicate, the copy to retain. For a leak, the image in the earlier split."""
    related_path: str | None = None
    label: Any = None
    """For a wrong label or an outlier, the image's label if it has one."""
    suggested_label: Any = None

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON fields. Those after `reason` are omitted where they are None."""
        optional_fields = {name: value for name in OPTIONAL_FIELDS if (value := getattr(self, name)) is not None}
        return {name: getattr(self, name) for name in REQUIRED_FIELDS} | optional_fields | self.get_record_fields()


REQUIRED_FIELDS, OPTIONAL_FIELDS = AuditFinding.__slots__[:5], AuditFinding.__slots__[5:]


class AuditReport(NotebookList[AuditFinding]):
    """The findings of an audit, grouped by check, and the worst first within each."""

    def __init__(
        self,
        findings: Iterable[AuditFinding],
        image_count: int,
        checks: Sequence[str],
        skipped: Mapping[str, str],
        notes: Sequence[str],
    ) -> None:
        super().__init__(findings)
        self.image_count = image_count
        """The number of images that were audited."""
        self.checks = list(checks)
        """The names of the checks that ran."""
        self.skipped = dict(skipped)
        """The reason for each requested check that did not run."""
        self.notes = list(notes)
        """Sentences on how the checks ran, and on any images that they left out."""

    @property
    def counts(self) -> dict[str, int]:
        """The number of findings of each check that ran."""
        counts = Counter(finding.check for finding in self)
        return {check: counts[check] for check in self.checks}

    @property
    def summary(self) -> str:
        """One sentence with the number of images, and the counts that are not 0."""
        counts = ", ".join(f"{check} {count:,}" for check, count in self.counts.items() if count)
        outcome = counts or ("no problems found" if self.checks else "no check applied")
        return f"Audited {self.image_count:,} image{'s' * (self.image_count != 1)}: {outcome}."
