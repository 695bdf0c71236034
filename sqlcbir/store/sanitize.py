"""Sanitizes a copy of a database for publication, by removing all information about the owner's machine."""

import json
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

from sqlcbir.errors import CbirError, DatabaseError
from sqlcbir.filesystem.content import compute_content_hash
from sqlcbir.imaging.decode import convert_to_jpeg
from sqlcbir.metadata.privacy import PrivateNames
from sqlcbir.metadata.reader import read_photo_metadata
from sqlcbir.results import format_key
from sqlcbir.store.database import Database
from sqlcbir.store.display_paths import read_display_path_mapper
from sqlcbir.store.linked_tables.records import read_records
from sqlcbir.store.linked_tables.source import quote_identifier, read_sources
from sqlcbir.store.metadata_index import mark_private_keywords, read_private_names
from sqlcbir.store.queries import load_query
from sqlcbir.store.secure_delete import delete_images
from sqlcbir.store.videos import read_frame_ids


class SanitizedCopy(NamedTuple):
    """The new paths of the remaining images, and the number of images in the user's tables that were converted."""

    paths: list[str]
    converted_count: int


def sanitize_copy(copy: Database, excluded_ids: set[int], keeps_location: bool) -> SanitizedCopy:
    """Delete `excluded_ids` and all private data from `copy`.

    `keeps_location` retains the coordinates, place names and people, with the text and the blobs that repeat them.
    The deleted values remain in the file's free pages until `erase_deleted_data` runs.
    """
    with copy.transaction():
        # A user's trigger could log each old path, and a read-only copy does not need it.
        for (name,) in copy.fetch_rows(load_query("sanitize", "select_user_triggers")):
            copy.execute(f"DROP TRIGGER {quote_identifier(name)}")
        mark_private_keywords(copy)
        private_names, converted_count = read_private_names(copy), 0
        deleted_ids = excluded_ids | {
            image_id for (image_id,) in copy.fetch_rows(load_query("sanitize", "select_deleted_ids"))
        }
        stored_paths: dict[int, str] = dict(copy.fetch_rows(load_query("sanitize", "select_paths")))
        # The image of a deleted table row is in no result, but is stored until the next ingest.
        deleted_ids |= read_records(copy, list(stored_paths)).stale_ids
        delete_images(copy, sorted(deleted_ids))
        for source in read_sources(copy):
            copy.execute(source.format_query("delete_dangling_links"))
            copy.execute(source.format_query("clear_file_states"))
        for name in (
            "file_columns",
            "video_columns",
            "failures",
            "directory_identities",
            "mount_points",
            "directories",
            "removals",
            "symlinks",
            "choices",
            "trash",
            "comparisons",
        ):
            copy.execute(load_query("sanitize", f"clear_{name}"))
        if not keeps_location:
            _clear_private_texts(copy, private_names)
            for table, column, keys in copy.fetch_rows(load_query("sanitize", "select_user_columns")):
                converted_count += _convert_private_blobs(copy, table, column, json.loads(keys), private_names)
            copy.execute(load_query("sanitize", "clear_locations"))
            copy.execute(load_query("sanitize", "clear_private_keywords"))
            copy.execute(load_query("metadata", "delete_queued_places"))
        # A trigger renames the frames with their videos.
        skipped_ids = deleted_ids | read_frame_ids(copy)
        image_paths = {image_id: path for image_id, path in stored_paths.items() if image_id not in skipped_ids}
        video_paths: dict[int, str] = dict(copy.fetch_rows(load_query("videos", "select_video_paths")))
        new_image_paths, new_video_paths = (_make_display_paths(copy, paths) for paths in (image_paths, video_paths))
        _rename_rows(copy, load_query("sanitize", "update_path"), image_paths, new_image_paths)
        _rename_rows(copy, load_query("sanitize", "update_video_path"), video_paths, new_video_paths)
    return SanitizedCopy([*new_image_paths.values(), *new_video_paths.values()], converted_count)


def _clear_private_texts(copy: Database, private_names: PrivateNames) -> None:
    """Erase each title and caption that has one of `private_names`, or a private keyword of its own image."""
    for image_id, *texts, private_keywords in copy.fetch_rows(load_query("sanitize", "select_texts")):
        own_names = PrivateNames((), json.loads(private_keywords))
        public_texts = [
            None if text and (private_names.occurs_in(text) or own_names.occurs_in(text)) else text for text in texts
        ]
        if public_texts != texts:
            copy.execute(load_query("sanitize", "update_texts"), (*public_texts, image_id))


def _convert_private_blobs(
    copy: Database, table: str, column: str, keys: list[str], private_names: PrivateNames
) -> int:
    """Replace each image in `column` that states a location or a person with a JPEG of its pixels. Return their count.

    `keys` identify a row of `table`. Removing the known fields would leave maker notes and embedded videos.
    """
    names = {
        "table": quote_identifier(table),
        "column": quote_identifier(column),
        "keys": ", ".join(map(quote_identifier, keys)),
        "placeholders": ", ".join("?" * len(keys)),
    }
    rows = copy.iter_rows(load_query("sanitize", "select_blobs").format(**names))
    if not (private_keys := [key for content, *key in rows if _has_private_metadata(content, private_names)]):
        return 0
    link_updates = [
        load_query("sanitize", "update_linked_content").format(link=quote_identifier(source.link))
        for source in read_sources(copy)
    ]
    with _suspend_triggers(copy, table):
        for key in private_keys:
            content = copy.fetch_value(load_query("sanitize", "select_blob").format(**names), key)
            try:
                jpeg = convert_to_jpeg(content)
                copy.execute(load_query("sanitize", "update_blob").format(**names), (jpeg, *key))
            except CbirError as error:
                raise DatabaseError(
                    f"No copy was made, because the location or people cannot be erased from {table}.{column} in the "
                    f"row {format_key(key)}. Replace that image, or give --keep-location. {error}"
                ) from error
            for sql in link_updates:
                copy.execute(sql, (len(jpeg), compute_content_hash(jpeg), len(content), compute_content_hash(content)))
    return len(private_keys)


def _has_private_metadata(content: bytes, private_names: PrivateNames) -> bool:
    metadata = read_photo_metadata(content)
    texts = metadata.title or "", metadata.caption or "", *metadata.keywords
    return (
        (metadata.latitude, metadata.altitude, metadata.city, metadata.state, metadata.country) != (None,) * 5
        or bool(metadata.people or metadata.private_keywords)
        or any(map(private_names.occurs_in, texts))
    )


@contextmanager
def _suspend_triggers(copy: Database, table: str) -> Iterator[None]:
    """Drop the triggers on `table` for the block. The user's could log the old value, and ours would unlink its row."""
    triggers = copy.fetch_rows(load_query("sanitize", "select_table_triggers"), (table,))
    for name, _ in triggers:
        copy.execute(f"DROP TRIGGER {quote_identifier(name)}")
    yield
    for _, sql in triggers:
        copy.execute(sql)


def _rename_rows(copy: Database, sql: str, old_paths: dict[int, str], new_paths: dict[int, str]) -> None:
    renames = [(path, row_id) for row_id, path in new_paths.items() if path != old_paths[row_id]]
    # A new path may be another row's old path, so rename through temporary paths that no file can have.
    copy.execute_many(sql, ((f"//{row_id}", row_id) for _, row_id in renames))
    copy.execute_many(sql, renames)


def list_unsanitized_tables(copy: Database) -> list[str]:
    """Return the names of the user's tables, and of the link tables that duplicate file paths from them."""
    link_tables = [
        source.link for source in read_sources(copy) if copy.fetch_value(source.format_query("select_any_file"))
    ]
    return [name for (name,) in copy.fetch_rows(load_query("linked_tables", "select_user_table_names"))] + link_tables


def _make_display_paths(copy: Database, stored_paths: dict[int, str]) -> dict[int, str]:
    """Map each image id in `stored_paths` to its display path, with a counter appended where paths collide."""
    path_mapper, linked_prefixes = (
        read_display_path_mapper(copy),
        tuple(source.path_prefix for source in read_sources(copy)),
    )
    ids_by_path: dict[str, int] = {}
    for image_id, path in stored_paths.items():
        stem, suffix = posixpath.splitext(
            path if path.startswith(linked_prefixes) else path_mapper.to_display_path(path)
        )
        names = (f"{stem} ({number}){suffix}" if number > 1 else stem + suffix for number in count(1))
        ids_by_path[next(name for name in names if name not in ids_by_path)] = image_id
    return {image_id: path for path, image_id in ids_by_path.items()}
