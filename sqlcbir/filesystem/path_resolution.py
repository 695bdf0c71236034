"""Resolves path arguments to root paths, and enumerates path prefixes and symlink chains."""

import os
from collections.abc import Iterable, Iterator, Sequence

from sqlcbir.errors import OptionError
from sqlcbir.filesystem.paths import StrPath, expand_user_path, is_within_directory, resolve_parent_links

_MAX_SYMLINK_DEPTH = 40  # The limit on Linux.


def resolve_root_paths(paths: Iterable[StrPath]) -> list[str]:
    """Return `paths` as sorted, unique absolute paths. Raise `OptionError` if one does not exist.

    Symbolic links are resolved, except where the last component is a link to a file.
    """
    root_paths = set()
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise OptionError(
                f"Expected the path of a directory or a file, got {type(path).__name__}. Pass each as an argument."
            )
        expanded_path = expand_user_path(path)
        if not os.path.exists(expanded_path):
            raise OptionError(f"There is no directory or file {os.fspath(path)}. Check the name and its drive.")
        root_paths.add(
            os.path.realpath(expanded_path) if os.path.isdir(expanded_path) else resolve_parent_links(expanded_path)
        )
    if not root_paths:
        raise OptionError("There is nothing to ingest. Name at least one directory or file.")
    return sorted(root_paths)


def map_argument_prefixes(paths: Sequence[StrPath]) -> dict[str, list[str]]:
    """Map each root path that may come from shell expansion to the prefixes of its unresolved argument.

    `--exclude private` must apply to `imgs/*/*`. A single directory, or a directory inside another of `paths`, is an
    explicit choice and is omitted.
    """
    argument_paths = {os.path.abspath(expand_user_path(path)) for path in paths}
    if not argument_paths or (len(argument_paths) == 1 and os.path.isdir(min(argument_paths))):
        return {}
    ancestor = os.getcwd()
    if not all(is_within_directory(path, ancestor) for path in argument_paths):
        ancestor = os.path.dirname(find_common_ancestor(os.path.dirname(min(argument_paths)), max(argument_paths)))
    prefixes_by_root = {}
    for path in sorted(argument_paths):
        prefixes = list_path_prefixes(ancestor, path)
        if not os.path.isdir(path) or argument_paths.isdisjoint(prefixes[:-1]):
            prefixes_by_root[resolve_root_paths([path])[0]] = prefixes
    return prefixes_by_root


def list_path_prefixes(ancestor: str, path: str) -> list[str]:
    """Return the prefixes of `path` below `ancestor`, shortest first: ("/a", "/a/b/c") gives ["/a/b", "/a/b/c"]."""
    prefixes: list[str] = []
    while path != ancestor and os.path.basename(path):
        prefixes.insert(0, path)
        path = os.path.dirname(path)
    return prefixes


def join_basenames(separator: str, prefixes: list[str]) -> str:
    """Return `separator` followed by the last components of `prefixes`, joined with slashes."""
    return separator + "/".join(map(os.path.basename, prefixes))


def find_common_ancestor(directory: str, other_path: str) -> str:
    """Return `directory` or its nearest ancestor that contains `other_path`."""
    while not is_within_directory(other_path, directory) and os.path.basename(directory):
        directory = os.path.dirname(directory)
    return directory


def iterate_symlink_chain(link_path: str) -> Iterator[str]:
    """Yield each intermediate path as the symbolic links in `link_path` are resolved, ending with the real path."""
    path = link_path
    for _ in range(_MAX_SYMLINK_DEPTH):
        first_link = next(filter(os.path.islink, list_path_prefixes("", path)), None)
        if first_link is None:
            break
        path = os.path.normpath(
            os.path.join(os.path.dirname(first_link), os.readlink(first_link)) + path[len(first_link) :]
        )
        yield path
    yield os.path.realpath(link_path)
