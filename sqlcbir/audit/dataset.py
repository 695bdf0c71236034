"""The images of one audit, with their sizes, labels and splits."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sqlcbir.arrays import Float64Array, Int64Array
from sqlcbir.audit.links import find_link_paths
from sqlcbir.audit.results import AuditFinding
from sqlcbir.errors import OptionError
from sqlcbir.filesystem.source_files import FileAllowlist
from sqlcbir.search.blend_features import find_excluded_ids
from sqlcbir.search.labels import (
    SPLIT_ROLES,
    derive_directory_labels,
    get_split_role,
    read_expression_values,
    read_image_paths,
    strip_common_prefix,
)
from sqlcbir.store.database import Database
from sqlcbir.store.linked_tables.source import read_sources
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import fetch_compatible_rows

# A year with an optional month and day, or a camera's directory, such as 100CANON.
_DATE_NAME_PATTERN = re.compile(
    r"(?<![^\W_])(19|20)\d\d(([01]\d)([0-3]\d)?)?(?!\d)|(^|/)(DCIM|[1-9]\d\d[A-Z_][A-Z_\d]{4})(/|$)"
)


class SplitMember(NamedTuple):
    """An occurrence of an image in a split."""

    rank: int  # An image leaks if it is also in a split of a lower rank.
    split: Any
    link_path: str | None  # The stored form of the path, if it leads through a symbolic link and so has no row.


@dataclass(frozen=True)
class AuditDataset:
    """The audited images. The dicts are keyed by image id, and omit the images without a value."""

    ids: Int64Array  # Sorted.
    sizes: Float64Array  # (len(ids), 2): the width and height, or NaN.
    paths: dict[int, str]
    labels: dict[int, Any]
    unlabeled_reason: str | None  # Why `labels` is empty, if the directories are not labels.
    split_members: dict[int, list[SplitMember]]  # The lowest rank first.

    @cached_property
    def split_ranks(self) -> dict[int, int]:
        """The lowest rank of each image."""
        return {image_id: members[0].rank for image_id, members in self.split_members.items()}

    def make_finding(
        self,
        check: str,
        image_id: int,
        score: float,
        reason: str,
        related_id: int | None = None,
        label: object = None,
        suggested_label: object = None,
    ) -> AuditFinding:
        """Return a finding with the paths of `image_id` and `related_id`."""
        related_path = None if related_id is None else self.paths[related_id]
        path, score = self.paths[image_id], round(min(max(float(score), 0), 1), 4)
        return AuditFinding(check, image_id, path, score, reason, related_id, related_path, label, suggested_label)


def read_dataset(
    database: Database,
    image_ids: Int64Array | None,
    table: str | None,
    label: str | None,
    split: str | None,
    video_frames: bool,
    to_display_path: Callable[[str], str],
    link_allowlist: FileAllowlist,
) -> AuditDataset:
    """Read those of `image_ids`, or of all images, that are still in the data set. Call it within a snapshot.

    `label` and `split` are SQL expressions, which may name the columns of `table`, or None for the directories.
    Symbolic links within `link_allowlist` add their targets to the splits of their directories.
    """
    sources = read_sources(database)
    rows = fetch_compatible_rows(database, load_query("audit", "select_images"))
    all_paths = read_image_paths(database, sources, table)
    ids = np.array([image_id for image_id, _, _ in rows], np.int64)
    mask = np.isin(ids, list(all_paths)) & ~np.isin(ids, find_excluded_ids(database, video_frames))
    if image_ids is not None:
        mask &= np.isin(ids, image_ids)
    paths = {image_id: all_paths[image_id] for image_id in ids[mask].tolist()}

    def read_values(expression: str, role: str) -> dict[int, Any]:
        if not isinstance(expression, str):
            raise OptionError(f"Expected the {role} as an SQL expression, got {type(expression).__name__}.")
        values = read_expression_values(database, sources, table, expression, role)
        return {image_id: value for image_id, value in values.items() if image_id in paths}

    display_paths = {image_id: to_display_path(path) for image_id, path in paths.items()}
    directories = derive_directory_labels(display_paths)
    splits = directories.splits if split is None else read_values(split, "split")
    labels = _shorten_labels(directories.labels) if label is None else read_values(label, "label")
    unlabeled_reason = None
    if label is None and not splits and _has_date_names(labels.values()):
        labels, unlabeled_reason = {}, "The directories are named after dates or cameras, so they are not labels."
    sizes = np.array([size for _, *size in rows], np.float64).reshape(-1, 2)[mask]
    # A link has no row that SQL could select or assign to a split.
    is_unfiltered = image_ids is None and table is None and split is None
    links = find_link_paths(database, paths, link_allowlist) if is_unfiltered else {}
    split_members = _list_split_members(splits, display_paths, links, to_display_path)
    return AuditDataset(ids[mask], sizes, paths, labels, unlabeled_reason, split_members)


def _list_split_members(
    splits: dict[int, Any], display_paths: dict[int, str], links: dict[str, int], to_display_path: Callable[[str], str]
) -> dict[int, list[SplitMember]]:
    """Return the occurrences of each image, from its own split in `splits` and from its paths in `links`."""
    link_paths = dict(enumerate(links, max(display_paths, default=0) + 1))  # By ids that no audited image has.
    if link_paths:
        link_display_paths = {key: to_display_path(path) for key, path in link_paths.items()}
        splits = derive_directory_labels(display_paths | link_display_paths).splits | splits
    members = defaultdict[int, list[SplitMember]](list)
    for key, rank in sorted(_rank_splits(splits).items(), key=lambda item: (item[1], item[0])):
        path = link_paths.get(key)
        members[key if path is None else links[path]].append(SplitMember(rank, splits[key], path))
    return dict(members)


def _shorten_labels(labels: dict[int, str]) -> dict[int, str]:
    """Remove the common prefix of the directories in `labels`, and the images that lie beside those directories."""
    directories = sorted(set(labels.values()) - {"."})
    if len(directories) > 1 and all(directory.startswith(f"{directories[0]}/") for directory in directories[1:]):
        del directories[0]
    names = dict(zip(directories, strip_common_prefix(directories), strict=True))
    return {image_id: names[directory] for image_id, directory in labels.items() if directory in names}


def _has_date_names(labels: Collection[str]) -> bool:
    """Return True if at least a third of `labels`, one for each image, contain a date or a camera's directory."""
    counts = Counter(labels)
    return 3 * sum(count for name, count in counts.items() if _DATE_NAME_PATTERN.search(name)) >= len(labels) > 0


def _rank_splits(splits: dict[int, Any]) -> dict[int, int]:
    """Rank training, then any splits with unknown names from the largest, then validation, then test."""
    counts = Counter(splits.values())
    roles = {name: get_split_role(name) for name in counts}
    unknown_names = [name for name, _ in counts.most_common() if not roles[name]]
    if len(set(roles.values())) == 1:  # Such as train1 and train2, which are then separate splits.
        roles, unknown_names = dict.fromkeys(roles), [name for name, _ in counts.most_common()]
    ranks = {name: rank for rank, name in enumerate([SPLIT_ROLES[0], *unknown_names, *SPLIT_ROLES[1:]])}
    return {image_id: ranks[roles[name] or name] for image_id, name in splits.items()}
