"""Records the directories of an ingest, their exclusion rules, and the symbolic links that the walk found."""

import os
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import batched

from sqlcbir.errors import OptionError
from sqlcbir.filesystem.directory_signature import read_directory_signature
from sqlcbir.filesystem.globs import ExclusionMatcher, ExclusionRule
from sqlcbir.filesystem.paths import (
    get_prefix_bounds,
    get_subtree_prefix,
    is_within_directory,
    to_absolute_path,
    to_local_path,
    to_stored_path,
)
from sqlcbir.filesystem.walk import DirectoryWalk
from sqlcbir.ingest.context import ROWS_PER_TRANSACTION, IngestContext
from sqlcbir.ingest.sync.availability import FileAvailability
from sqlcbir.store.database import Database
from sqlcbir.store.directories import (
    add_symlinks,
    delete_directories,
    delete_symlinks,
    read_empty_directories,
    read_exclusion_rules,
    write_directories,
    write_exclusion_rules,
)
from sqlcbir.store.queries import load_query


def record_directories(context: IngestContext, walk: DirectoryWalk) -> None:
    """Store the root directories of `walk`, and append this ingest's exclusion rules to their stored rules."""
    directories = [root for root in sorted(walk.explicit_roots) if os.path.isdir(root) and walk.includes_path(root)]
    signatures = {
        to_stored_path(directory, context.base_directory): str(read_directory_signature(directory))
        for directory in directories
    }
    write_directories(context.database, signatures)
    if not walk.exclusions.rules:
        return
    with context.database.transaction():
        stored_rules = read_exclusion_rules(context.database)
        for directory in sorted({*directories, *walk.exclusion_scopes}):
            old_rules = stored_rules.get(directory, [])
            new_rules = [_drop_unrelated_anchors(rule, directory) for rule in walk.exclusions.rules]
            if (rules := list(dict.fromkeys(old_rules + new_rules))) != old_rules:
                write_exclusion_rules(context.database, directory, rules)


def drop_exclusions(context: IngestContext, roots: Sequence[str]) -> None:
    """Delete the globs `context.drop_exclusions` from the directories at or below the real paths `roots`."""
    if not context.drop_exclusions:
        return
    with context.database.transaction():
        stored_rules, unmatched_globs = read_exclusion_rules(context.database), set(context.drop_exclusions)
        for directory, rules in stored_rules.items():
            retained_rules = [rule for rule in rules if rule.glob not in context.drop_exclusions]
            if retained_rules != rules and any(is_within_directory(directory, root) for root in roots):
                write_exclusion_rules(context.database, directory, retained_rules)
                unmatched_globs -= {rule.glob for rule in rules}
        if unmatched_globs:
            descriptions = [
                f"{rule.glob!r} in "
                + to_local_path(to_stored_path(directory, context.base_directory), context.base_directory)
                for directory, rules in stored_rules.items()
                for rule in rules
            ]
            raise OptionError(
                f"The exclusion {min(unmatched_globs)!r} is not remembered for the given directories, "
                "so nothing was changed. "
                + (
                    f"Name one of these and its directory: {', '.join(descriptions[:10])}."
                    if descriptions
                    else "None is remembered."
                )
            )


def delete_pruned_directories(context: IngestContext, walk: DirectoryWalk) -> None:
    """Delete the stored directories in the scope of `walk` that no longer exist and have no images left."""
    paths = {path: context.to_absolute_path(path) for path in read_empty_directories(context.database)}
    delete_directories(
        context.database, [path for path in paths if walk.get_scope(paths[path]) and not os.path.isdir(paths[path])]
    )


def find_excluded_ids(database: Database) -> set[int]:
    """Return the ids of the images whose stored paths match a stored exclusion rule.

    `file_status` is stale after an interrupted ingest, and for an image that was restored from the trash.
    """
    exclusions = ExclusionMatcher(stored_rules=read_exclusion_rules(database))

    @cache
    def is_excluded_directory(path: str) -> bool:
        return bool(os.path.basename(path)) and is_excluded(path, True)

    def is_excluded(path: str, is_directory: bool) -> bool:
        return is_excluded_directory(os.path.dirname(path)) or exclusions.matches_stored_rules([], path, is_directory)

    rows = database.iter_rows(load_query("directories", "select_file_paths")) if exclusions else ()
    return {image_id for image_id, path in rows if is_excluded(to_absolute_path(path, database.directory), False)}


def _drop_unrelated_anchors(rule: ExclusionRule, directory: str) -> ExclusionRule:
    """Return `rule` without the anchors that are outside `directory` and do not exist.

    A glob such as "drafts" also resolves against the working directory, where it usually matches nothing.
    """
    anchors = [
        anchor for anchor in rule.anchors if is_within_directory(anchor[0], directory) or os.path.lexists(anchor[0])
    ]
    return rule._replace(anchors=tuple(anchors))


def update_symlinks(
    context: IngestContext, walk: DirectoryWalk, link_paths: Iterable[str], availability: FileAvailability
) -> None:
    """Store `link_paths`, and delete the rows of links that no longer exist below `walk.roots`.

    A link in an unreadable directory or on an unmounted volume may still exist, so its row is retained.
    """

    def is_deleted(path: str, root: str) -> bool:
        if not is_within_directory(path, root) or os.path.islink(path):
            return False
        return not availability.is_unreachable(path) and (
            context.force or not availability.is_directory_replaced(path, None)
        )

    for root in filter(os.path.isdir, walk.roots):
        lower_bound, upper_bound = get_prefix_bounds(get_subtree_prefix(root, context.base_directory))
        for rows in context.database.iter_pages(
            load_query("directories", "select_symlinks_between"), lower_bound, upper_bound
        ):
            delete_symlinks(
                context.database, [path for (path,) in rows if is_deleted(context.to_absolute_path(path), root)]
            )
    for batch in batched(link_paths, ROWS_PER_TRANSACTION):
        add_symlinks(context.database, batch)
