"""Moves spare files to the trash, restores them, and deletes them. No other module moves or deletes a photo."""

import errno
import os
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from itertools import batched
from pathlib import PurePath

from sqlcbir.dedup.grouping.results import Duplicate
from sqlcbir.dedup.trash.results import SkippedFile, TrashedFile, TrashReport
from sqlcbir.dedup.trash.verification import FilePair, PairVerifier
from sqlcbir.dedup.video.stored_video import StoredVideo
from sqlcbir.errors import DatabaseError, OptionError
from sqlcbir.filesystem.paths import (
    TRASH_DIRECTORY_NAME,
    StrPath,
    encode_stored_path,
    expand_user_path,
    is_within_directory,
    iterate_ancestors,
    parse_paths,
    resolve_parent_links,
)
from sqlcbir.filesystem.source_files import FileAllowlist
from sqlcbir.ingest.report import ProgressCallback, ignore_progress
from sqlcbir.store import trash as entries_table
from sqlcbir.store.database import Database
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import require_collection
from sqlcbir.store.trash import EntryState, TrashEntry, read_entries, recover_interrupted_operations
from sqlcbir.store.writer import write_session

# A batch costs two commits and one listing of each of its directories. Limiting the number of batches keeps the total
# cost linear when one directory contains most of the files.
_MIN_BATCH_SIZE = 64
_MAX_BATCH_COUNT = 32


class _SkipFileError(Exception):
    """Leaves one file where it is. The message is the reason."""


def list_trash(database: Database) -> list[TrashedFile]:
    """Return the files in the trash, ordered by original path."""
    require_collection(database)
    recover_interrupted_operations(database)
    base = database.directory
    return [TrashedFile.from_entry(entry, base) for entry in read_entries(database)]


def select_verified_spares(
    database: Database, spares: Sequence[Duplicate], originals: FileAllowlist, progress: ProgressCallback
) -> list[Duplicate]:
    """Return those of `spares` that `trash_files` would move now. It trusts no cached result, and writes nothing."""
    verifier, verified_spares = PairVerifier(database, originals), []
    for batch in _iterate_batches(spares, "Verifying files", progress):
        pairs = verifier.verify_spares(batch)
        verifier.refresh(pairs.values())
        verified_spares += [spare for spare in batch if verifier.find_keep_reason(pairs[spare.id]) is None]
    return verified_spares


def trash_files(
    database: Database,
    spares: Sequence[Duplicate],
    originals: FileAllowlist = True,
    progress: ProgressCallback = ignore_progress,
) -> TrashReport:
    """Move each of `spares` to the trash if it is still spare beside the image that it was compared with."""
    if not spares:
        return TrashReport()
    started_at = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S")
    batch_name = f"{started_at.replace(' ', '-').replace(':', '')}-{secrets.token_hex(3)}"
    with _begin_operation(database) as operation:
        verifier = PairVerifier(database, originals)

        def move_file(pairs: dict[int, FilePair], entry: TrashEntry) -> None:
            _raise_if_retained(verifier.find_keep_reason(pairs[entry.image_id]))
            trash_path = entry.get_trash_path(operation.base)
            os.makedirs(os.path.dirname(trash_path), exist_ok=True)
            os.rename(entry.get_original_path(operation.base), trash_path)
            entries_table.write_state(database, [entry.image_id], "trashed")

        for batch in _iterate_batches(spares, "Moving to the trash", progress):
            pairs, entries = verifier.verify_spares(batch), []
            with database.transaction():
                for spare in batch:
                    with operation.skip_on_error(spare.id, spare.path):
                        pair = pairs[spare.id]
                        _raise_if_retained(pair.keep_reason)
                        entries.append(_insert_entry(database, pair, verifier, batch_name, started_at))
            operation.apply(entries, partial(move_file, pairs), partial(verifier.refresh, pairs.values()))
    return operation.report


def restore_files(
    database: Database,
    paths: Sequence[StrPath] = (),
    ids: Iterable[int] = (),
    progress: ProgressCallback = ignore_progress,
) -> TrashReport:
    """Move files from the trash to their original paths, without overwriting any file.

    `paths` are original files or directories, or paths in the trash. With neither `paths` nor `ids`, all are restored.
    """
    require_collection(database)
    image_ids = set(ids)
    if not (paths or read_entries(database)):
        return TrashReport()
    _select_entries(database, paths, image_ids)  # Reject a bad path before anything is written.
    with _begin_operation(database) as operation:

        def restore_file(entry: TrashEntry) -> None:
            operation.require_file(entry)
            _rename_without_overwriting(entry.get_trash_path(operation.base), entry.get_original_path(operation.base))
            entries_table.mark_restored(database, entry, operation.base)

        # Of two files with one original path, the more recently trashed is restored.
        selected = _select_entries(database, paths, image_ids, must_match=False)
        entries = sorted(selected, key=lambda entry: entry.trashed_at, reverse=True)
        for batch in _iterate_batches(entries, "Restoring", progress):
            operation.apply(operation.commit_intent(batch, "restoring"), restore_file)
    return operation.report


def empty_trash(
    database: Database, originals: FileAllowlist = True, progress: ProgressCallback = ignore_progress
) -> TrashReport:
    """Delete each trashed file and its image if the file is spare now, beside its keeper or that one's replacement."""
    require_collection(database)
    if not read_entries(database):
        return TrashReport()
    with _begin_operation(database) as operation:
        verifier = PairVerifier(database, originals)

        def delete_file(pairs: dict[int, FilePair], entry: TrashEntry) -> None:
            operation.require_file(entry)
            _raise_if_retained(verifier.find_keep_reason(pairs[entry.image_id]))
            # If the row cannot be deleted, or the file cannot, the savepoint leaves both.
            with database.transaction():
                entries_table.mark_deleted(database, entry)
                os.unlink(entry.get_trash_path(operation.base))

        image_ids = [entry.image_id for entry in read_entries(database)]
        for batch in _iterate_batches(image_ids, "Emptying the trash", progress):
            entries = read_entries(database, batch)
            pairs = verifier.verify_entries(entries)
            entries = operation.commit_intent(entries, "deleting")
            operation.apply(entries, partial(delete_file, pairs), partial(verifier.refresh, pairs.values()))
    return operation.report


class _Operation:
    """The steps that trashing, restoring and emptying share."""

    def __init__(self, database: Database) -> None:
        self.base = database.directory
        self.report = TrashReport()
        self._database = database

    @contextmanager
    def skip_on_error(self, image_id: int, path: str) -> Iterator[None]:
        """Report a file as skipped if the block raises `_SkipFileError` or `OSError`."""
        try:
            yield
        except _SkipFileError as error:
            self.report.skipped.append(SkippedFile(image_id, path, str(error)))
        except FileNotFoundError:
            self.report.skipped.append(SkippedFile(image_id, path, "it or its directory is no longer there"))
        except OSError as error:
            self.report.skipped.append(SkippedFile(image_id, path, f"the file system refused: {error.strerror}"))

    def commit_intent(self, entries: Iterable[TrashEntry], state: EntryState) -> list[TrashEntry]:
        """Set the state of `entries`. An entry without a file keeps its state, which recovery must not misread."""
        updated = [
            entry._replace(state=state) if os.path.lexists(entry.get_trash_path(self.base)) else entry
            for entry in entries
        ]
        with self._database.transaction():
            entries_table.write_state(self._database, [e.image_id for e in updated if e.state == state], state)
        return updated

    def apply(
        self,
        entries: Sequence[TrashEntry],
        change_file: Callable[[TrashEntry], None],
        prepare: Callable[[], None] = lambda: None,
    ) -> None:
        """Call `prepare`, and `change_file` for each entry, while the write lock keeps other operations out."""
        database = self._database
        with database.transaction():
            prepare()
            current = {entry.image_id: entry for entry in read_entries(database, [e.image_id for e in entries])}
            for entry in entries:
                file, current_entry = TrashedFile.from_entry(entry, self.base), current.get(entry.image_id)
                with self.skip_on_error(file.id, file.path):
                    if not current_entry or (current_entry.batch, current_entry.state) != (entry.batch, entry.state):
                        raise _SkipFileError("another command changed the trash meanwhile; run this one again")
                    try:
                        change_file(entry)
                    except _SkipFileError, OSError:
                        self._cancel_intent(entry)
                        raise
                    self.report.files.append(file)
        entries_table.remove_empty_directories(entries, self.base)

    def require_file(self, entry: TrashEntry) -> None:
        """Raise unless the entry's file is in the trash. If it is known to be gone, its image becomes missing."""
        try:
            os.lstat(entry.get_trash_path(self.base))
        except FileNotFoundError:
            trash_parent = PurePath(entry.get_batch_directory(self.base)).parent.parent
            if not (os.path.isdir(trash_parent) and os.listdir(trash_parent)):
                raise _SkipFileError(
                    f"{trash_parent} is absent or empty; mount its drive, or ingest its new path"
                ) from None
            entries_table.mark_missing(self._database, entry)
            raise _SkipFileError("it is no longer in the trash; its image is now marked as missing") from None

    def _cancel_intent(self, entry: TrashEntry) -> None:
        if entry.state == "moving":
            entries_table.mark_restored(self._database, entry, self.base)
        else:
            entries_table.write_state(self._database, [entry.image_id], "trashed")


@contextmanager
def _begin_operation(database: Database) -> Iterator[_Operation]:
    if database.in_transaction:
        raise DatabaseError(
            "A rollback cannot undo moving or deleting a file, so the trash needs a connection without an open "
            "transaction. Commit first, or use one in autocommit mode."
        )
    with write_session(database):
        entries_table.recover_trash(database)
        try:
            yield _Operation(database)
        except BaseException:
            with suppress(DatabaseError):  # On a full disk, the next command recovers instead.
                entries_table.recover_trash(database)
            raise


def _iterate_batches[Item](items: Sequence[Item], stage: str, progress: ProgressCallback) -> Iterator[tuple[Item, ...]]:
    batch_size = max(_MIN_BATCH_SIZE, len(items) // _MAX_BATCH_COUNT + 1)
    for index, batch in enumerate(batched(items, batch_size)):
        progress(stage, index * batch_size, len(items))
        yield batch


def _raise_if_retained(keep_reason: str | None) -> None:
    if keep_reason:
        raise _SkipFileError(keep_reason)


def _insert_entry(
    database: Database, pair: FilePair, verifier: PairVerifier, batch_name: str, trashed_at: str
) -> TrashEntry:
    """Create the batch directory for a verified pair, and record the intent to move its file there."""
    image, keeper, base = pair.image, pair.keeper, database.directory
    assert image
    assert image.file
    assert keeper
    directory = _find_trash_parent(image.file.path, verifier.find_root(image.file.path))
    paths = encode_stored_path(directory, base), batch_name, encode_stored_path(image.file.path, directory)
    entry = TrashEntry(image.id, *paths, keeper.id, keeper.path, pair.selection, trashed_at, "moving", image.size)
    # The file may come from a directory that other users cannot read.
    os.makedirs(entry.get_batch_directory(base), 0o700, exist_ok=True)
    keeper_file_id = keeper.id
    if isinstance(image, StoredVideo) and isinstance(keeper, StoredVideo):
        entry, keeper_file_id = entry._replace(video_id=image.video_id), keeper.video_id
    if not entries_table.execute_on_file(
        database,
        load_query("trash", "mark_trashed"),
        entry,
        path=image.path,
        hash=image.hash,
        keeper_file_id=keeper_file_id,
        keeper_hash=keeper.hash,
    ):
        entries_table.remove_empty_directories([entry], base)
        raise _SkipFileError("it or its keeper has been trashed or replaced since they were compared")
    database.execute(load_query("trash", "insert_entry"), entry._asdict())
    return entry


def _find_trash_parent(path: str, root: str) -> str:
    """Return the highest writable directory from `root` down to the file `path` that is on the file's file system."""
    device, candidates = os.stat(path).st_dev, []
    for directory in map(str, PurePath(path).parents):
        if not is_within_directory(directory, root) or os.stat(directory).st_dev != device:
            break
        if _is_trash_writable(directory):
            candidates.append(directory)
    if not candidates:
        raise _SkipFileError("no directory above it is writable, so there is no trash for it")
    return candidates[-1]


def _is_trash_writable(parent: str) -> bool:
    """Return True if `parent` has a writable trash directory, or one can be created. Another user may own it."""
    path = os.path.join(parent, TRASH_DIRECTORY_NAME)
    if not os.path.lexists(path):
        return os.access(parent, os.W_OK)
    return stat.S_ISDIR(os.lstat(path).st_mode) and os.access(path, os.W_OK | os.X_OK)


def _rename_without_overwriting(source: str, destination: str) -> None:
    os.makedirs(os.path.dirname(destination), exist_ok=True)
    try:
        # Unlike a rename, this fails if the destination exists.
        os.link(source, destination, follow_symlinks=False)
    except OSError as error:
        if error.errno == errno.EEXIST or os.path.lexists(destination):
            raise _SkipFileError("another file has its path now; rename that file first") from None
        os.rename(source, destination)  # FAT, exFAT and some shares have no hard links.
    else:
        try:
            with suppress(FileNotFoundError):  # If another process has removed it, `destination` is the only name.
                os.unlink(source)
        except OSError:
            os.unlink(destination)
            raise


def _select_entries(
    database: Database, paths: Sequence[StrPath], image_ids: set[int], must_match: bool = True
) -> list[TrashEntry]:
    """Return the entries with `image_ids`, and those at or below `paths`. With neither, return all."""
    entries, base = read_entries(database), database.directory
    if not (paths or image_ids):
        return entries
    arguments = {
        resolve_parent_links(expand_user_path(path)): path
        for path in parse_paths(paths, "the path of a trashed file or of a directory")
    }
    selected, unmatched = [], set(arguments)
    for entry in entries:
        locations = map(os.path.normpath, (entry.get_original_path(base), entry.get_trash_path(base)))
        matched = arguments.keys() & {path for location in locations for path in iterate_ancestors(location)}
        unmatched -= matched
        if matched or entry.image_id in image_ids:
            selected.append(entry)
    if unmatched and must_match:
        raise OptionError(
            f"No trashed file was at or below {arguments[min(unmatched)]}, so nothing was restored. "
            "`sqlcbir trash DB` lists the paths."
        )
    return selected
