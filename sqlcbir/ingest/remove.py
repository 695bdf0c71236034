"""Implements `Collection.remove`, which deletes rows and never modifies an image file."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from sqlcbir.errors import DatabaseError, OptionError
from sqlcbir.filesystem.paths import (
    StrPath,
    encode_stored_path,
    expand_user_path,
    get_prefix_bounds,
    iterate_ancestors,
    normalize_path,
    parse_paths,
    resolve_parent_links,
    to_absolute_path,
)
from sqlcbir.ingest.sync.removals import record_removals
from sqlcbir.store.database import Database, SqlParams, get_result_code
from sqlcbir.store.directories import (
    delete_directories,
    delete_symlinks,
    read_directories,
    read_empty_directories,
    read_exclusion_rules,
    read_symlinks,
)
from sqlcbir.store.images import read_paths, select_ids_where
from sqlcbir.store.linked_tables.records import resolve_keys
from sqlcbir.store.linked_tables.setup import unlink_source
from sqlcbir.store.linked_tables.source import bind_table_expression, read_sources, select_table_sources
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import fetch_compatible_rows, require_collection
from sqlcbir.store.secure_delete import delete_images
from sqlcbir.store.trash import recover_interrupted_operations
from sqlcbir.store.videos import adapt_query, read_sibling_frames
from sqlcbir.store.writer import write_session
from sqlcbir.validation import MAX_INTEGER, parse_integer


@dataclass
class _RemovalSelection:
    """The rows to delete: images by id, and the rows of the other tables by stored path."""

    ids: set[int] = field(default_factory=set)
    failures: list[str] = field(default_factory=list)
    directories: list[str] = field(default_factory=list)
    symlinks: list[str] = field(default_factory=list)
    named_paths: list[str] = field(default_factory=list)  # The absolute paths that the arguments denote.


def remove_images(
    database: Database,
    paths: Sequence[StrPath],
    ids: object,
    keys: object,
    table: str | None,
    where: str | None,
    params: SqlParams,
) -> int:
    """Delete the selected images in one transaction, and return their count. See `Collection.remove`.

    A frame selects its whole video, which counts as one.
    """
    has_explicit_images = bool(paths) or ids is not None or keys is not None
    if not (has_explicit_images or where or table):
        raise OptionError("There is nothing to remove. Give a path, an id, a key, a table or a condition.")
    recover_interrupted_operations(database)
    with database.snapshot():
        require_collection(database)
        sources = read_sources(database)
        selection = _select_by_paths(database, paths)
        selection.ids |= _validate_ids(database, ids)
        selection.ids.update(() if keys is None else resolve_keys(database, sources, table, keys))
        if condition := bind_table_expression(sources, table, where):
            matching_ids = set(select_ids_where(database, condition, params).tolist())
            selection = _RemovalSelection(selection.ids & matching_ids if has_explicit_images else matching_ids)
        video_ids_by_frame = read_sibling_frames(database, selection.ids)
        selection.ids.update(video_ids_by_frame)
    unlinked_sources = select_table_sources(sources, table) if table and not (has_explicit_images or where) else []
    if selection == _RemovalSelection() and not unlinked_sources:
        return 0
    try:
        with write_session(database), database.transaction():
            _delete_selection(database, selection)
            for source in sources:
                database.execute(source.format_query("delete_dangling_links"))
            for source in unlinked_sources:
                database.execute(load_query("linked_tables", "delete_failures"), get_prefix_bounds(source.path_prefix))
                unlink_source(database, source)
    except DatabaseError as error:
        if get_result_code(error.__cause__) != sqlite3.SQLITE_CONSTRAINT:
            raise
        raise DatabaseError(
            f"Nothing was removed, because a table of yours forbids it ({error.__cause__}). "
            "Delete the rows there that refer to these images, or declare ON DELETE CASCADE."
        ) from error
    return len(selection.ids) - len(video_ids_by_frame) + len(set(video_ids_by_frame.values()))


def _delete_selection(database: Database, selection: _RemovalSelection) -> None:
    """Delete the rows in `selection`. Call within a transaction, so that no image is trashed after the check."""
    ids = sorted(selection.ids)
    if trashed_path := database.fetch_value(load_query("ingest", "select_first_trashed_path"), (json.dumps(ids),)):
        raise OptionError(
            f"{trashed_path} is in the trash, so nothing was removed. "
            "First run `sqlcbir trash DB --restore` or `sqlcbir trash DB --empty`."
        )
    database.execute(load_query("ingest", "clear_keeper_paths"), (json.dumps(ids),))
    already_empty = read_empty_directories(database)
    record_removals(database, ids, selection.named_paths)
    delete_images(database, ids)
    database.execute_many(load_query("ingest", "delete_failure"), [(path,) for path in selection.failures])
    delete_directories(database, [*selection.directories, *(read_empty_directories(database) - already_empty)])
    delete_symlinks(database, selection.symlinks)


def _validate_ids(database: Database, ids: object) -> set[int]:
    values = () if ids is None else ids if isinstance(ids, Iterable) and not isinstance(ids, str | bytes) else [ids]
    requested_ids = {parse_integer(value, "the id", -MAX_INTEGER) for value in values}
    if unknown_ids := requested_ids - read_paths(database, list(requested_ids)).keys():
        raise OptionError(f"There is no image with the id {min(unknown_ids)}, so nothing was removed.")
    return requested_ids


def _select_by_paths(database: Database, paths: Sequence[StrPath]) -> _RemovalSelection:
    """Select the images, failures, directories and symbolic links at or below `paths`."""
    if not paths:
        return _RemovalSelection()
    arguments = set(parse_paths(paths, "the path of a file or a directory", "Pass ids as id=."))
    resolved_paths = _resolve_arguments(database, arguments)
    selection, unmatched_arguments = _RemovalSelection(named_paths=list(resolved_paths)), set(arguments)

    for field_name, stored_path, image_id, is_file in _list_rows(database):
        if is_file:
            ancestors = iterate_ancestors(os.path.normcase(to_absolute_path(stored_path, database.directory)))
            matching_arguments = [argument for ancestor in ancestors for argument in resolved_paths.get(ancestor, ())]
        else:
            matching_arguments = [stored_path] * (stored_path in arguments)
        unmatched_arguments.difference_update(matching_arguments)
        if matching_arguments and image_id is not None:
            selection.ids.add(image_id)
        elif matching_arguments:
            getattr(selection, field_name).append(stored_path)
    if unmatched_arguments:
        raise OptionError(
            f"No image is stored at or below {min(unmatched_arguments)}, so nothing was removed. "
            "Give the path relative to the current directory."
        )
    return selection


def _resolve_arguments(database: Database, arguments: set[str]) -> dict[str, list[str]]:
    """Map absolute paths, in their stored Unicode normalization, to the `arguments` that denote them.

    The files may be deleted, so paths are compared as text. A symbolic link without a row also denotes its target.
    """
    typed_paths = []
    for argument in arguments:
        link_path = resolve_parent_links(expand_user_path(argument))
        has_row = fetch_compatible_rows(
            database,
            adapt_query(load_query("ingest", "select_image_by_path"), link_path),
            (encode_stored_path(link_path, database.directory),),
        )
        typed_paths += [
            (argument, os.path.normcase(path))
            for path in ({link_path} if has_row else {link_path, os.path.realpath(link_path)})
        ]
    variants: dict[str, set[str]] = {normalize_path(path): set() for _, path in typed_paths}
    for _, stored_path, _, is_file in _list_rows(database) if not all(map(str.isascii, variants)) else ():
        for ancestor in (
            iterate_ancestors(os.path.normcase(to_absolute_path(stored_path, database.directory))) if is_file else ()
        ):
            variants.get(normalize_path(ancestor), set()).add(ancestor)
    resolved_paths: dict[str, list[str]] = {}
    for argument, path in typed_paths:
        resolved_paths.setdefault(_choose_path_variant(path, variants[normalize_path(path)]), []).append(argument)
    return resolved_paths


def _choose_path_variant(path: str, stored_variants: set[str]) -> str:
    """Return `path`, or its stored Unicode normalization if that is the only file that `path` can denote."""
    if path in stored_variants or len(stored_variants) != 1:
        return path
    (variant,) = stored_variants
    if not os.path.lexists(path):
        return variant
    return variant if os.path.lexists(variant) and os.path.samestat(os.lstat(path), os.lstat(variant)) else path


def _list_rows(database: Database) -> Iterator[tuple[str, str, int | None, bool]]:
    """Yield (field of `_RemovalSelection`, stored path, image id, is a file system path) for every stored path."""
    for field_name, query_name in ("ids", "select_image_paths_after"), ("failures", "select_failed_paths_after"):
        for rows in database.iter_pages(load_query("ingest", query_name), ""):
            yield from ((field_name, path, image_id, is_file) for path, image_id, is_file in rows)
    for *paths, image_id in fetch_compatible_rows(database, load_query("videos", "select_frame_files")):
        yield from (("ids", path, image_id, True) for path in paths)
    directories = {
        *read_directories(database),
        *(encode_stored_path(path, database.directory) for path in read_exclusion_rules(database)),
    }
    yield from (("directories", path, None, True) for path in directories)
    yield from (("symlinks", path, None, True) for path in read_symlinks(database))
