"""What refers to a stored image from elsewhere: the user's foreign keys and records, links and catalogues."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache

from sqlcbir.dedup.retention.catalogues import CatalogueIndex
from sqlcbir.filesystem.ignore_patterns import is_system_file
from sqlcbir.filesystem.paths import iterate_ancestors, to_absolute_path
from sqlcbir.filesystem.source_files import SourceFileResolver
from sqlcbir.store.database import Database
from sqlcbir.store.directories import read_symlinks
from sqlcbir.store.linked_tables.records import read_record_paths
from sqlcbir.store.linked_tables.source import quote_identifier
from sqlcbir.store.queries import load_query

_LINK_REASON = "a symbolic link points to it"

type _DirectoryScan = tuple[set[str], CatalogueIndex]  # The set has the real paths of the targets of links.


def read_referencing_tables(database: Database, image_ids: Iterable[int]) -> dict[int, str]:
    """Map each of `image_ids` to a user's table with a foreign key value that refers to it, if there is one."""
    tables_by_id: dict[int, str] = {}
    encoded_ids = json.dumps(list(image_ids))
    for table, parent_table, id_column, column_pairs in database.fetch_rows(load_query("trash", "select_foreign_keys")):
        parent_columns, child_columns = (
            ", ".join(map(quote_identifier, columns)) for columns in zip(*json.loads(column_pairs), strict=True)
        )
        sql = load_query("trash", "select_referenced_ids").format(
            id=id_column,
            parent=quote_identifier(parent_table),
            key=parent_columns,
            child=quote_identifier(table),
            values=child_columns,
        )
        tables_by_id |= {image_id: table for (image_id,) in database.fetch_rows(sql, (encoded_ids,))}
    return tables_by_id


class PathReferences:
    """The files that records, symbolic links and catalogues point to. Each source is read once."""

    def __init__(self, database: Database, file_resolver: SourceFileResolver) -> None:
        self._file_resolver = file_resolver
        self._record_files = read_record_paths(database)
        self._recorded_targets = set(
            resolve_links(to_absolute_path(path, file_resolver.base_directory) for path in read_symlinks(database))
        )
        self._get_scans, self._get_scan = cache(self._scan_library), cache(self._scan_directory)

    def find_keep_reason(self, path: str, root: str) -> str | None:
        """Return what points to the file at `path`, or None. `root` is the top of its library."""
        real_path = os.path.realpath(path)
        if real_path in self._record_files:
            return "a record of one of your tables points to it"
        if real_path in self._recorded_targets:
            return _LINK_REASON
        for link_targets, catalogues in self._get_scans(root):
            if reason := _LINK_REASON if real_path in link_targets else catalogues.find_keep_reason(path):
                return reason
        return None

    def _scan_library(self, root: str) -> list[_DirectoryScan]:
        """Scan the tree below `root`, and the directories above it without their subdirectories."""
        directories = filter(self._file_resolver.is_allowed, iterate_ancestors(root))
        return [self._get_scan(directory, directory == root) for directory in directories]

    def _scan_directory(self, directory: str, is_recursive: bool) -> _DirectoryScan:
        link_targets, catalogues = set(), CatalogueIndex(self._file_resolver)
        for entry in iterate_entries(directory, is_recursive):
            if entry.is_symlink():
                link_targets.add(os.path.realpath(entry.path))
            catalogues.add_file(entry.path, entry.name)
        return link_targets, catalogues


def resolve_links(paths: Iterable[str]) -> Iterator[str]:
    """Yield the real path of the target of each symbolic link among `paths`, whether or not the target exists."""
    return (os.path.realpath(path) for path in paths if os.path.islink(path))


def iterate_entries(root: str, is_recursive: bool = True) -> Iterator[os.DirEntry[str]]:
    """Yield the files and the symbolic links below `root`, outside system directories. No link is followed."""
    directories = [root]
    while directories:
        with suppress(OSError), os.scandir(directories.pop()) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    yield entry
                elif is_recursive and not is_system_file(entry.name):
                    directories.append(entry.path)
