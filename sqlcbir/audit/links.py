"""Finds the other paths of stored images. Ingest gives no row to a symbolic link whose target has one."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping

from sqlcbir.dedup.retention.references import iterate_entries
from sqlcbir.filesystem.globs import ExclusionMatcher
from sqlcbir.filesystem.ignore_patterns import is_system_file
from sqlcbir.filesystem.path_resolution import list_path_prefixes
from sqlcbir.filesystem.paths import encode_stored_path, is_within_directory, iterate_ancestors, to_absolute_path
from sqlcbir.filesystem.source_files import FileAllowlist, SourceFileResolver
from sqlcbir.store.database import Database
from sqlcbir.store.directories import read_directories, read_exclusion_rules


def find_link_paths(database: Database, paths: Mapping[int, str], originals: FileAllowlist) -> dict[str, int]:
    """Map each path that leads through a symbolic link to one of the stored `paths`, to the id of that image.

    The link is to the file or to a directory above it. It is below an ingested directory that `originals` allows.
    """
    links_by_target, base = defaultdict[str, set[str]](set), database.directory
    for link in _iterate_links(database, originals):
        if not is_within_directory(link, target := os.path.realpath(link)):  # It would form a cycle.
            links_by_target[target].add(link)
    ids_by_path = {}
    for image_id, stored_path in paths.items() if links_by_target else ():
        path = to_absolute_path(stored_path, base)
        for target in iterate_ancestors(path):
            for link in sorted(links_by_target.get(target, ())):
                ids_by_path[encode_stored_path(link + path.removeprefix(target), base)] = image_id
    return {path: ids_by_path[path] for path in sorted(ids_by_path.keys() - paths.values())}


def _iterate_links(database: Database, originals: FileAllowlist) -> Iterator[str]:
    """Yield the absolute paths of the symbolic links that ingest does not exclude."""
    exclusions = ExclusionMatcher(stored_rules=read_exclusion_rules(database))
    roots = [to_absolute_path(directory, database.directory) for directory in read_directories(database)]
    for root in filter(SourceFileResolver(database.file, originals).is_allowed, roots):
        for entry in iterate_entries(root):
            if entry.is_symlink() and not is_system_file(entry.name):
                prefixes = list_path_prefixes(root, entry.path) if exclusions else []
                if not any(exclusions.matches_stored_rules([], prefix, os.path.isdir(prefix)) for prefix in prefixes):
                    yield entry.path
