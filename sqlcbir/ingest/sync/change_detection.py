"""Detects new and modified files by comparing stat signatures with the stored rows."""

import json
import os
from collections.abc import Sequence
from itertools import batched

from sqlcbir.filesystem.content import FileFailure, make_read_failure
from sqlcbir.filesystem.file_state import (
    FileStat,
    ScannedFile,
    SidecarSignatures,
    make_stat_signature,
    stat_with_change_time,
)
from sqlcbir.filesystem.source_files import SourceFileResolver
from sqlcbir.filesystem.walk import DirectoryWalk, WalkEntry
from sqlcbir.imaging.formats import is_still_image, is_video_name
from sqlcbir.ingest.context import IngestContext
from sqlcbir.ingest.extraction.spool import Spool
from sqlcbir.ingest.sync.removals import RemovalFilter
from sqlcbir.store.database import Row
from sqlcbir.store.queries import load_query
from sqlcbir.store.videos import adapt_query, execute_for_files

_BATCH_SIZE = 1000
_ChangedFile = tuple[ScannedFile, os.stat_result, Row]  # A file that differs from its stored row, with that row.


def _is_format_2_mtime(stored_value: object, paths: list[str], signatures: SidecarSignatures) -> bool:
    """Return True if `stored_value` is the current mtime of the one sidecar in `paths` that format 2 tracked."""
    tracked_paths = paths[:1] if paths[0].lower().endswith(".xmp") else paths
    return any(signatures[path][:1] == (stored_value,) for path in tracked_paths)


class ChangeScanner:
    """Collects the new and modified files, the read failures, and the number of matched rows per root."""

    def __init__(self, context: IngestContext, removals: RemovalFilter) -> None:
        self.changed_files = Spool[ScannedFile]()
        self.read_failures = Spool[tuple[FileStat, FileFailure]]()
        self.matched_row_counts: dict[str, int] = {}
        self._context, self._removals = context, removals

    def scan_roots(self, walk: DirectoryWalk) -> None:
        """Compare every image file of `walk` with its row, and fill this scanner's attributes."""

        def record_directory_error(stored_path: str, error: OSError) -> None:
            self.read_failures.extend([(FileStat(stored_path), make_read_failure(error))])

        file_count = 0
        for root in walk.roots:  # The list grows as symbolic links to directories are found.
            self.matched_row_counts[root] = 0
            for entries in batched(walk.iterate_images(root, record_directory_error), _BATCH_SIZE):
                videos = [entry for entry in entries if is_video_name(entry[1])] if walk.accepts_videos else []
                images = [entry for entry in entries if not is_video_name(entry[1])] if videos else entries
                self.matched_row_counts[root] += sum(self._compare_batch(batch) for batch in (images, videos) if batch)
                file_count += len(entries)
                self._context.progress("Looking", file_count, None)
        self._context.report.add_skip_counts(walk.skip_counts)
        self._removals.delete_cancelled()

    def close(self) -> None:
        """Delete the temporary files of both spools."""
        self.changed_files.close()
        self.read_failures.close()

    def _compare_batch(self, entries: Sequence[WalkEntry]) -> int:
        """Compare `entries` with their rows, enqueue the changed files, and return the number of matched rows.

        The entries are all images or all videos. A row with a `file_status` is not counted, so that its status is
        checked again.
        """
        paths = [stored_path for _, stored_path, _, _ in entries]
        rows = self._context.database.fetch_rows(
            adapt_query(load_query("ingest", "select_stat_signatures"), paths[0]),
            (json.dumps(paths, ensure_ascii=False),),
        )
        changed_files, unchanged_count, matched_count = [], 0, 0
        upgraded_rows: list[tuple[int | None, str]] = []
        signatures = SidecarSignatures()
        for (absolute_path, stored_path, is_link, sidecars), row in zip(entries, rows, strict=True):
            try:
                stat_result = stat_with_change_time(absolute_path)
            except OSError as error:
                self.read_failures.extend([(FileStat(stored_path), make_read_failure(error))])
                continue
            size, mtime_ns, inode, ctime_ns, stored_sidecar_hash, is_stored_without_status = row
            matched_count += is_stored_without_status
            signature = make_stat_signature(stat_result)
            name, sidecar_hash = "", None
            if sidecars and (sidecar_paths := sidecars.find_all(name := absolute_path[len(sidecars.directory) :])):
                sidecar_hash = signatures.compute_hash(sidecar_paths)
                if sidecar_hash != stored_sidecar_hash and _is_format_2_mtime(
                    stored_sidecar_hash, sidecar_paths, signatures
                ):
                    upgraded_rows.append((sidecar_hash, stored_path))
                    stored_sidecar_hash = sidecar_hash
                    row = (*row[:4], sidecar_hash, is_stored_without_status)
            if signature == (size, mtime_ns, inode, ctime_ns) and sidecar_hash == stored_sidecar_hash:
                unchanged_count += 1
            else:
                file_stat = FileStat(stored_path, *signature, is_link, sidecar_hash)
                if size is None and not self._removals.accepts_file(file_stat):
                    continue
                owned_paths = sidecars.find_owned(name, is_still_image) if sidecars and sidecar_hash else ()
                changed_files.append((ScannedFile(absolute_path, file_stat, owned_paths), stat_result, row))
        if upgraded_rows:
            with self._context.database.transaction():
                self._context.database.execute_many(load_query("ingest", "set_sidecar_hash"), upgraded_rows)
        self._context.report.unchanged += unchanged_count
        if changed_files:
            self._enqueue_files(changed_files if unchanged_count else self._absorb_inode_changes(changed_files))
        return matched_count

    def _enqueue_files(self, files: list[_ChangedFile]) -> None:
        file_resolver = SourceFileResolver(self._context.database.file, True)
        regular_files = []
        for file, stat_result, _ in files:
            if (denial_reason := file_resolver.find_denial_reason(file.absolute_path, stat_result)) == "database":
                self._context.report.not_photos["this database"] += 1
            elif denial_reason is None:
                regular_files.append(file)
            else:
                self.read_failures.extend(
                    [(FileStat(file.file_stat.path), FileFailure("unreadable", "It is not a regular file."))]
                )
        self.changed_files.extend(regular_files)

    def _absorb_inode_changes(self, files: list[_ChangedFile]) -> list[_ChangedFile]:
        """Store the new inode of each file in which nothing else changed, and return the remaining `files`.

        Memory cards and some network shares assign new inodes on each mount. This is skipped if two files have the same
        size and mtime, because they could have swapped paths.
        """
        if len({file.file_stat.signature[:2] for file, _, _ in files}) < len(files):
            return files
        renumbered_files: list[_ChangedFile] = []
        remaining_files: list[_ChangedFile] = []
        for item in files:
            file, _, (size, mtime_ns, inode, ctime_ns, sidecar_mtime_ns, _) = item
            is_same_version = file.file_stat._replace(inode=inode).signature == (size, mtime_ns, inode, ctime_ns)
            differs_only_in_inode = is_same_version and file.file_stat.sidecar_mtime_ns == sidecar_mtime_ns
            (renumbered_files if differs_only_in_inode else remaining_files).append(item)
        if len(renumbered_files) < 2:
            return files
        with self._context.database.transaction():
            execute_for_files(
                self._context.database,
                load_query("ingest", "set_inode"),
                [file.file_stat._asdict() for file, *_ in renumbered_files],
            )
        self._context.report.unchanged += len(renumbered_files)
        return remaining_files
