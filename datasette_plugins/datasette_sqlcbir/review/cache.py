"""Caches the groups of a duplicate review. A group is evaluated again when its files or its choices change."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from datasette_sqlcbir.gallery.sort_index import make_natural_sort_key
from sqlcbir.dedup.grouping.results import Duplicate
from sqlcbir.ingest.report import ProgressCallback
from sqlcbir.search.feature_index import get_feature_index
from sqlcbir.store.database import Database
from sqlcbir.store.images import read_paths
from sqlcbir.store.queries import load_query
from sqlcbir.store.trash import read_choices

if TYPE_CHECKING:
    from sqlcbir.dedup.grouping.comparison_cache import ComparisonRows
    from sqlcbir.dedup.grouping.pipeline import GroupingState
    from sqlcbir.filesystem.source_files import FileAllowlist


class ReviewQuery(NamedTuple):
    """The parameters of a review, and its cache key."""

    kind: str
    image_ids: frozenset[int] | None  # Only these images can be spare. None selects all images.
    visible_condition: str | None  # The SQL condition that excludes the images hidden from the actor.


class ReviewGroup(NamedTuple):
    """A group of duplicates, with what is needed to sort and to invalidate it."""

    members: list[Duplicate]
    anchor_id: int
    anchor_path: str
    """The stored path of the member that sorts first. It orders the groups, and no choice changes it."""
    inputs: object
    """The state of the members' files and choices. The cached group is valid while this is unchanged."""


@dataclass
class ReviewCache:
    """The cached groups of one `ReviewQuery`."""

    review_query: ReviewQuery
    originals: FileAllowlist
    computed_rows: ComparisonRows
    """The comparisons that all reviews share. They outlive a revision. A read connection cannot store them."""
    _revision: object = field(default_factory=object)
    _groups: list[ReviewGroup] = field(default_factory=list)
    _state: GroupingState | None = None

    def update(self, database: Database, revision: object, progress: ProgressCallback) -> list[ReviewGroup]:
        """Return the current groups. Recompute all if `revision` has changed, and otherwise only the outdated ones.

        This uses no read snapshot, which would block an ingest while the files are read.
        """
        from sqlcbir.dedup.grouping.pipeline import GroupingState

        progress("Looking for copies", 0, None)
        if revision != self._revision:
            self._state, self._revision = GroupingState(self.computed_rows), object()
            self._groups, self._revision = self._find_groups(database, self.review_query.image_ids, progress), revision
        reader = _InputReader(database, self.originals, read_choices(database))
        outdated_groups = [group for group in self._groups if group.inputs != reader.read_inputs(group.members)]
        if outdated_ids := _collect_ids(outdated_groups):
            selected_ids = self.review_query.image_ids
            new_groups = self._find_groups(
                database, outdated_ids if selected_ids is None else selected_ids & outdated_ids, progress
            )
            # An image is in one group only, or it could be spare in one and the keeper in another.
            replaced_ids = outdated_ids | _collect_ids(new_groups)
            valid_groups = [group for group in self._groups if replaced_ids.isdisjoint(_collect_ids([group]))]
            self._groups = _sort_groups(valid_groups + new_groups)
        return self._groups

    def _find_groups(
        self, database: Database, image_ids: frozenset[int] | None, progress: ProgressCallback
    ) -> list[ReviewGroup]:
        """Return the groups that contain any of `image_ids`, or all groups if it is None."""
        from sqlcbir.dedup.grouping.pipeline import find_duplicates
        from sqlcbir.dedup.options import parse_duplicate_options

        # Read first, so that a choice stored during the search marks its group as outdated.
        choices = read_choices(database)
        options = parse_duplicate_options(
            database,
            kind=self.review_query.kind,
            where=None if image_ids is None else load_query("datasette", "where_id_in_list"),
            params=() if image_ids is None else {"ids": json.dumps(sorted(image_ids))},
            visible=self.review_query.visible_condition,
        )
        member_lists = find_duplicates(
            database, get_feature_index(database), self.originals, progress, options, self._state
        )
        paths = read_paths(database, [member.id for members in member_lists for member in members])
        reader, groups = _InputReader(database, self.originals, choices), []
        for members in member_lists:
            anchor = min(members, key=lambda member: make_natural_sort_key(paths.get(member.id, "")))
            groups.append(ReviewGroup(members, anchor.id, paths.get(anchor.id, ""), reader.read_inputs(members)))
        return _sort_groups(groups)


class _InputReader:
    """Reads `Group.inputs`. It caches directory listings, so use a new one for each pass."""

    def __init__(self, database: Database, allowed: FileAllowlist, choices: Mapping[int, str]) -> None:
        from sqlcbir.dedup.retention.file_context import ContextReader
        from sqlcbir.filesystem.source_files import SourceFileResolver

        self._originals = SourceFileResolver(database.file, allowed)
        self._context_reader = ContextReader(database, allowed)
        self._choices = choices

    def read_inputs(self, members: list[Duplicate]) -> object:
        return [(self._choices.get(member.id), self._read_file_state(member)) for member in members]

    def _read_file_state(self, member: Duplicate) -> object:
        file = self._originals.resolve_file(member.path, member.size)
        return file if isinstance(file, str) else (file.signature, self._context_reader.read(member.path))


def _collect_ids(groups: list[ReviewGroup]) -> frozenset[int]:
    return frozenset(member.id for group in groups for member in group.members)


def _sort_groups(groups: list[ReviewGroup]) -> list[ReviewGroup]:
    return sorted(groups, key=lambda group: make_natural_sort_key(group.anchor_path))
