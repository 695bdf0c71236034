"""Runs the checks of an audit. It only reads, and holds no database lock while it compares images."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sqlcbir.arrays import Int64Array
from sqlcbir.audit.checks import CheckSkippedError, parse_checks
from sqlcbir.audit.copies import CopyChecks
from sqlcbir.audit.dataset import read_dataset
from sqlcbir.audit.distances import ImageDistances
from sqlcbir.audit.image_checks import ImageChecks
from sqlcbir.audit.label_checks import MIN_IMAGE_COUNT, LabelChecks
from sqlcbir.audit.results import AuditFinding, AuditReport
from sqlcbir.filesystem.source_files import FileAllowlist
from sqlcbir.imaging.formats import NON_VIDEO_TYPES
from sqlcbir.ingest.report import ProgressCallback, ignore_progress
from sqlcbir.scoring.weights import WeightsLike, parse_weights
from sqlcbir.search.blend_features import BlendFeatures
from sqlcbir.search.feature_index import FeatureIndex
from sqlcbir.search.query.request import SearchRequest
from sqlcbir.search.results import format_left_out_warning
from sqlcbir.search.stored_channels import get_optional_channel, read_channel
from sqlcbir.store.database import Database
from sqlcbir.store.linked_tables.records import read_records
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import read_meta, require_collection

_SUBJECT_CHANNEL = "subject"
_MIN_SUBJECT_FRACTION = 0.9


@dataclass(frozen=True)
class AuditOptions:
    """The arguments of `Collection.audit`, with `image_ids` in place of its condition."""

    checks: str | Iterable[str] | None = None
    image_ids: Int64Array | None = None
    """The images to audit, or None for all. No finding refers to any other image, or to a file that failed."""
    label: str | None = None
    split: str | None = None
    table: str | None = None
    weights: WeightsLike = None
    video_frames: bool = False
    originals: FileAllowlist = True
    includes_links: bool = True
    """Whether a leak may name a symbolic link, which has no row."""
    to_display_path: Callable[[str], str] = str
    """Maps a stored path to the path whose directories are its label and split, which findings may quote."""


def run_audit(
    database: Database, index: FeatureIndex, options: AuditOptions, progress: ProgressCallback = ignore_progress
) -> AuditReport:
    """Run the checks of `options`, and return their findings."""
    checks = parse_checks(options.checks)
    return Auditor(database, index, options, progress).run_checks(checks)


class Auditor:
    """The state of one audit, which its checks share."""

    def __init__(
        self, database: Database, index: FeatureIndex, options: AuditOptions, progress: ProgressCallback
    ) -> None:
        self._database, self._index, self._options, self._progress = database, index, options, progress
        self._notes: list[str] = []
        self._findings: dict[str, list[AuditFinding]] = {}
        with database.snapshot():
            require_collection(database)
            for name, _ in parse_weights(options.weights).optional:  # Raise before any slow check runs.
                get_optional_channel(database, name)
            self._dataset = read_dataset(
                database,
                options.image_ids,
                options.table,
                options.label,
                options.split,
                options.video_frames,
                options.to_display_path,
                options.includes_links and options.originals,
            )

    def run_checks(self, checks: list[str]) -> AuditReport:
        """Return the report of `checks`, in their order."""
        images = ImageChecks(self._database, self._dataset, self._notes, self._progress)
        copies = CopyChecks(self._database, self._index, self._dataset, self._options.originals, self._progress)
        # In this order, the image that a duplicate or a leak relates to can be one that has no finding itself.
        functions: dict[str, Callable[[], list[AuditFinding]]] = {
            "unreadable": self._find_unreadable,
            "wrong_label": lambda: self.label_checks.find_wrong_labels(),
            "outlier": lambda: self.label_checks.find_outliers(),
            "duplicate": lambda: copies.find_duplicates(self._get_listed_ids("wrong_label")),
            "leak": lambda: copies.find_leaks(self._get_listed_ids("duplicate")),
            "blurry": images.find_blurry,
            "dark": images.find_dark,
            "overexposed": images.find_overexposed,
            "low_information": images.find_low_information,
            "odd_size": images.find_odd_sizes,
        }
        skipped = {}
        for check in filter(checks.__contains__, functions):
            try:
                if check != "unreadable" and not len(self._dataset.ids):
                    raise CheckSkippedError("There are no images to check.")
                self._findings[check] = sorted(functions[check](), key=lambda finding: -finding.score)
            except CheckSkippedError as error:
                skipped[check] = str(error)
        findings = [finding for check in checks for finding in self._findings.get(check, ())]
        records = read_records(self._database, [finding.id for finding in findings if finding.id is not None])
        return AuditReport(
            (
                replace(finding, **records.get_match_fields(finding.id)) if finding.id in records.by_id else finding
                for finding in findings
                if finding.id not in records.stale_ids
            ),
            len(self._dataset.ids),
            [check for check in checks if check in self._findings],
            {check: skipped[check] for check in checks if check in skipped},
            self._notes,
        )

    @cached_property
    def label_checks(self) -> LabelChecks:
        """The checks that compare features, by the `subject` channel if nearly all images have it."""
        weights = self._options.weights
        with self._database.snapshot():
            if weights is None and read_meta(self._database, _SUBJECT_CHANNEL) is not None:
                subject_ids = read_channel(self._database, _SUBJECT_CHANNEL).ids
                if np.isin(self._dataset.ids, subject_ids).mean() >= _MIN_SUBJECT_FRACTION:
                    weights = {_SUBJECT_CHANNEL: 1}
            features = BlendFeatures(
                self._database, self._index, SearchRequest({"k": 1, "weights": weights}, is_batch=True)
            )
        ids, left_out = features.select_comparable(self._dataset.ids)
        if len(ids) < MIN_IMAGE_COUNT:
            raise CheckSkippedError(f"There are fewer than {MIN_IMAGE_COUNT} images to compare.")
        if self._options.weights is None:
            self._notes.append(
                "Outliers and labels were judged by the subject channel."
                if weights
                else "Outliers and labels were judged by colour and structure. Ingest with --subject to find more."
            )
        self._notes += filter(None, [format_left_out_warning(left_out)])
        return LabelChecks(self._dataset, ImageDistances(features, ids), self._notes, self._progress)

    def _get_listed_ids(self, check: str) -> set[int]:
        return {finding.id for finding in self._findings.get(check, ()) if finding.id is not None}

    def _find_unreadable(self) -> list[AuditFinding]:
        if self._options.image_ids is not None:
            raise CheckSkippedError("Only some images were selected, and a file that failed has no row to select.")
        rows = self._database.fetch_rows(load_query("audit", "select_failures"))
        failures = [(path, kind, error) for path, kind, error, image_type in rows if image_type not in NON_VIDEO_TYPES]
        # A file whose decoder is not installed may be intact.
        if unsupported_count := sum(kind == "unsupported" for _, kind, _ in failures):
            self._notes.append(
                f"Files not checked, because their decoder is not installed: {unsupported_count:,}. Ingest names it."
            )
        return [
            AuditFinding("unreadable", None, path, 1.0, error)
            for path, kind, error in failures
            if kind != "unsupported"
        ]
