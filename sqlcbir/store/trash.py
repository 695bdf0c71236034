"""What the user keeps (`cbir_choices`) and trashes (`cbir_trash`), and the recovery of interrupted trash operations.

Each operation commits its intent as the entry's state, then changes the file and the entry under the write lock. After
an interruption, the location of the file says whether the operation took place.
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import Literal, NamedTuple

from sqlcbir.errors import DatabaseError
from sqlcbir.filesystem.paths import TRASH_DIRECTORY_NAME, encode_stored_path, is_within_directory, to_absolute_path
from sqlcbir.store.database import Database, Row, install_busy_handler
from sqlcbir.store.directories import read_directories
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import ensure_collection, fetch_compatible_rows
from sqlcbir.store.secure_delete import delete_images
from sqlcbir.store.videos import read_sibling_frames

# Both retain the image's file. "keeper" also makes it the keeper of its group.
type Choice = Literal["keeper", "keep"]
type EntryState = Literal["moving", "trashed", "restoring", "deleting"]
# "among" allows a keeper on another file system or in a backup directory; "prefer" allows only the latter.
type KeeperSelection = Literal["among", "prefer"]


class TrashEntry(NamedTuple):
    """A row of `cbir_trash`, with the size of its file. Paths are in their stored encoding."""

    image_id: int
    directory: str
    batch: str
    relative_path: str
    keeper_id: int
    keeper_path: str
    keeper_selection: KeeperSelection | None
    trashed_at: str
    state: EntryState
    size: int | None
    video_id: int | None = None  # Set if the file is a video. `image_id` is then one of its frames.

    def get_original_path(self, base_directory: str) -> str:
        """Return the absolute path that the file had. `base_directory` is the database's real directory."""
        return to_absolute_path(f"{self.directory}/{self.relative_path}", base_directory)

    def get_batch_directory(self, base_directory: str) -> str:
        """Return the absolute path of the trash subdirectory of this entry's batch."""
        return to_absolute_path(f"{self.directory}/{TRASH_DIRECTORY_NAME}/{self.batch}", base_directory)

    def get_trash_path(self, base_directory: str) -> str:
        """Return the absolute path of the file in the trash."""
        return to_absolute_path(
            f"{self.directory}/{TRASH_DIRECTORY_NAME}/{self.batch}/{self.relative_path}", base_directory
        )


def read_trashed_ids(database: Database) -> frozenset[int]:
    """Return the ids of the images that have an entry in `cbir_trash`."""
    return frozenset(
        image_id for (image_id,) in fetch_compatible_rows(database, load_query("trash", "select_trashed_ids"))
    )


def read_entries(database: Database, image_ids: Sequence[int] | None = None) -> list[TrashEntry]:
    """Return the entries of `image_ids`, or all of them, ordered by original path."""
    encoded_ids = None if image_ids is None else json.dumps(image_ids)
    entries = [
        TrashEntry(*row)
        for row in fetch_compatible_rows(database, load_query("trash", "select_entries"), (encoded_ids,))
    ]
    for entry in entries:
        path = f"{entry.batch}/{entry.relative_path}"
        if "\0" in entry.directory + path or not {"", ".", ".."}.isdisjoint(path.replace(os.sep, "/").split("/")):
            raise DatabaseError(
                f"The row of image {entry.image_id} in cbir_trash has the invalid path {path!r}. Delete that row."
            )
    return entries


def write_state(database: Database, image_ids: Iterable[int], state: EntryState) -> None:
    """Set the `state` of the entries of `image_ids`."""
    database.execute_many(load_query("trash", "set_state"), [(image_id, state) for image_id in image_ids])


def execute_on_file(database: Database, sql: str, entry: TrashEntry, **params: str | int | bytes | None) -> list[Row]:
    """Execute `sql` on the table that holds the file of `entry`, with the id of its row as the parameter `file_id`."""
    if entry.video_id is None:
        return database.fetch_rows(sql, {**params, "file_id": entry.image_id})
    return database.fetch_rows(sql.replace("cbir_images", "cbir_videos"), {**params, "file_id": entry.video_id})


def mark_restored(database: Database, entry: TrashEntry, base_directory: str) -> None:
    """Delete `entry`, and give its image its original path and no status."""
    path = encode_stored_path(entry.get_original_path(base_directory), base_directory)
    execute_on_file(database, load_query("trash", "displace_other_image"), entry, path=path)
    execute_on_file(database, load_query("trash", "restore_image"), entry, path=path)
    database.execute(load_query("trash", "delete_entry"), (entry.image_id,))


def mark_missing(database: Database, entry: TrashEntry) -> None:
    """Delete the entry of a file that another program has taken out of the trash."""
    for name in "inherit_keeper", "delete_entry":
        database.execute(load_query("trash", name), (entry.image_id,))
    execute_on_file(database, load_query("trash", "mark_missing"), entry)


def mark_deleted(database: Database, entry: TrashEntry) -> None:
    """Delete the image, or all the frames, of a file that has been deleted."""
    database.execute(load_query("trash", "inherit_keeper"), (entry.image_id,))
    delete_images(database, list(read_sibling_frames(database, [entry.image_id])) or [entry.image_id])


def has_interrupted_entries(database: Database) -> bool:
    """Return True if an entry is in a transitional state."""
    return bool(fetch_compatible_rows(database, load_query("trash", "has_interrupted_entries")))


def recover_interrupted_operations(database: Database) -> None:
    """Complete or cancel the operations that a kill or a full disk interrupted, if `database` is writable."""
    if has_interrupted_entries(database):
        with suppress(DatabaseError), install_busy_handler(database):
            recover_trash(database)


def recover_trash(database: Database) -> None:
    """Make the entries agree with the files, after an interruption or a change by another program."""
    base_directory = database.directory
    suspect_ids = [
        entry.image_id
        for entry in read_entries(database)
        if entry.state != "trashed" or not os.path.lexists(entry.get_trash_path(base_directory))
    ]
    if not suspect_ids:
        return
    with database.transaction():
        directories = read_directories(database)
        for entry in read_entries(database, suspect_ids):
            _recover_entry(
                database, _follow_moved_directory(database, entry, directories, base_directory), base_directory
            )


def remove_empty_directories(entries: Iterable[TrashEntry], base_directory: str) -> None:
    """Remove the trash directories that held `entries`, if they are now empty."""
    for entry in entries:
        trash_directory = os.path.dirname(entry.get_batch_directory(base_directory))
        with suppress(OSError):
            for directory in PurePath(entry.get_trash_path(base_directory)).parents:
                if is_within_directory(str(directory), trash_directory):
                    with suppress(FileNotFoundError):
                        os.rmdir(directory)


def _follow_moved_directory(
    database: Database, entry: TrashEntry, directories: list[str], base_directory: str
) -> TrashEntry:
    """Return `entry`, updated if its trash has moved to an ingested directory or to one above its keeper."""
    if os.path.lexists(entry.get_batch_directory(base_directory)):
        return entry
    for directory in [*directories, *(parent.as_posix() for parent in PurePath(entry.keeper_path).parents)]:
        if os.path.lexists((moved_entry := entry._replace(directory=directory)).get_trash_path(base_directory)):
            database.execute(load_query("trash", "set_directory"), (entry.image_id, directory))
            return moved_entry
    return entry


def _is_at_original_path(database: Database, entry: TrashEntry, base_directory: str) -> bool:
    """Return True if the file at the original path of `entry` is its file, and not that of another image."""
    path = entry.get_original_path(base_directory)
    return (
        os.path.isfile(path)
        and (entry.state == "moving" or os.path.getsize(path) == entry.size)
        and not execute_on_file(
            database, load_query("trash", "has_other_image"), entry, path=encode_stored_path(path, base_directory)
        )[0][0]
    )


def _recover_entry(database: Database, entry: TrashEntry, base_directory: str) -> None:
    trash_path, original_path = entry.get_trash_path(base_directory), entry.get_original_path(base_directory)
    try:
        os.lstat(trash_path)
    except FileNotFoundError:
        is_at_original_path = _is_at_original_path(database, entry, base_directory)
        if entry.state == "moving" and is_at_original_path:
            mark_restored(database, entry, base_directory)
        elif not os.path.isdir(entry.get_batch_directory(base_directory)):
            return  # The drive may only be unmounted.
        elif entry.state == "deleting":
            mark_deleted(database, entry)
        elif is_at_original_path:
            mark_restored(database, entry, base_directory)
        else:
            mark_missing(database, entry)
    except OSError:
        return
    else:
        write_state(database, [entry.image_id], "trashed")
        with suppress(OSError):
            # A restore was interrupted between creating the hard link and removing the name in the trash.
            status = os.lstat(trash_path)
            if entry.state == "restoring" and status.st_nlink > 1 and os.path.samestat(status, os.lstat(original_path)):
                os.unlink(trash_path)
                mark_restored(database, entry, base_directory)


def read_choices(database: Database) -> dict[int, Choice]:
    """Map each image id that has a choice to that choice."""
    return dict(fetch_compatible_rows(database, load_query("trash", "select_choices")))


def write_choices(database: Database, choices: Mapping[int, Choice | None]) -> None:
    """Store `choices` in one transaction. None deletes an image's choice, and unknown ids are ignored."""
    ensure_collection(database)
    with database.transaction():
        database.execute_many(load_query("trash", "delete_choice"), [(image_id,) for image_id in choices])
        database.execute_many(
            load_query("trash", "insert_choice"), [(image_id, choice) for image_id, choice in choices.items() if choice]
        )
