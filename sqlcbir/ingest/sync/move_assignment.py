"""Assigns files with identical content to stored rows, in time linear in their number."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from sqlcbir.filesystem.file_state import FileStat
from sqlcbir.filesystem.paths import find_common_stored_directory

# The names that file managers, browsers and users give to copies.
COPY_NAME_PATTERN = re.compile(r"(?<![a-z])(cop(y|ie|ia)|kopie|backup|duplicate|export)|\(\d+\)\.\w+$", re.IGNORECASE)

# Returns a key that a file shares with the row that it was moved from. None matches nothing.
_KeyFunction = Callable[[FileStat], Hashable | None]


def match_rows_to_files(rows: Mapping[int, FileStat], files: Sequence[FileStat]) -> dict[int, FileStat]:
    """Map each image id in `rows` to one of `files`, until either is exhausted.

    All have the same content, and no row is known to still have its file at its path.
    """
    if len(rows) == len(files) == 1:
        return {next(iter(rows)): files[0]}
    assignments: dict[int, FileStat] = {}
    unassigned_rows = dict(rows)
    unassigned_files = sorted(files, key=lambda file: (len(COPY_NAME_PATTERN.findall(file.path)), file.path))
    key_functions = list(_generate_key_functions(list(rows.values()), files))
    # Renames and metadata-preserving copies keep the mtime, so match on key and mtime first, and then on the key alone.
    for compares_mtime, get_key in [
        (compares_mtime, get_key) for compares_mtime in (True, False) for get_key in key_functions
    ]:
        files_by_key = defaultdict(list)
        for file in reversed(unassigned_files):
            files_by_key[get_key(file), compares_mtime and file.mtime_ns].append(file)
        for image_id, row in list(unassigned_rows.items()):
            if (key := get_key(row)) is not None and (candidates := files_by_key[key, compares_mtime and row.mtime_ns]):
                assignments[image_id] = candidates.pop()
                del unassigned_rows[image_id]
        assigned_files = set(assignments.values())
        unassigned_files = [file for file in unassigned_files if file not in assigned_files]
    _restore_unchanged_paths(assignments, rows, unassigned_files)
    return assignments


def _generate_key_functions(rows: Sequence[FileStat], files: Sequence[FileStat]) -> Iterator[_KeyFunction]:
    """Yield the key functions in descending order of reliability."""
    yield lambda file_stat: file_stat.path
    old_paths, new_paths = _strip_common_directory(rows), _strip_common_directory(files)
    if sorted(old_paths.values()) == sorted(new_paths.values()):
        # An entire directory was moved. If it was copied, other files may have reused the old inode numbers.
        yield (old_paths | new_paths).get
    yield lambda file_stat: file_stat.inode or None
    for depth in range(max(file_stat.path.count("/") for file_stat in files), 0, -1):
        yield lambda file_stat, depth=depth: tuple(file_stat.path.split("/")[-depth:])  # type: ignore[misc]
    yield lambda file_stat: True


def _strip_common_directory(file_stats: Sequence[FileStat]) -> dict[FileStat, str]:
    paths = [file_stat.path for file_stat in file_stats]
    prefix_length = len(find_common_stored_directory(min(paths, default=""), max(paths, default="")))
    return {file_stat: file_stat.path[prefix_length:] for file_stat in file_stats}


def _restore_unchanged_paths(
    assignments: dict[int, FileStat], rows: Mapping[int, FileStat], unassigned_files: list[FileStat]
) -> None:
    """Update `assignments` so that no row leaves a path that still has its content, unless another row takes it."""
    ids_by_path = {row.path: image_id for image_id, row in rows.items()}
    while unassigned_files:
        file = unassigned_files.pop()
        if (image_id := ids_by_path.get(file.path)) in assignments:
            unassigned_files.append(assignments[image_id])
            assignments[image_id] = file
