"""The labels and data-set splits of images, from their directories or from a user's SQL expression."""

import posixpath
import re
from collections import defaultdict
from itertools import takewhile
from typing import Any, NamedTuple

from sqlcbir.errors import OptionError
from sqlcbir.store.database import Database
from sqlcbir.store.images import read_labels
from sqlcbir.store.linked_tables.records import read_records
from sqlcbir.store.linked_tables.source import TableSource, bind_table_expression

_SPLIT_NAME_PATTERN = re.compile(
    r"(.*[_. -])?((?P<train>train|training|trainval)|(?P<validation>val|valid|validation|dev)"
    r"|(?P<test>test|testing|eval|holdout))([_. -]?(\d+|set|data|images))?",
    re.IGNORECASE,
)
SPLIT_ROLES = "train", "validation", "test"


class DirectoryLabels(NamedTuple):
    """What the directories say about each image, by id."""

    labels: dict[int, str]  # The directory, without the names of splits.
    splits: dict[int, str]  # The name of the split's directory, for the images that are in one.


def get_split_role(name: object) -> str | None:
    """Return the entry of `SPLIT_ROLES` that `name`, such as "val2017", is a spelling of, or None."""
    match = _SPLIT_NAME_PATTERN.fullmatch(name) if isinstance(name, str) else None
    return match and next(role for role in SPLIT_ROLES if match[role])


def read_expression_values(
    database: Database, sources: list[TableSource], table: str | None, expression: str, role: str
) -> dict[int, Any]:
    """Map image ids to the value of the SQL `expression`, unless that is NULL. Errors call it by its `role`.

    It may use the columns of the linked `table`, which may be None if only one table is linked.
    """
    try:
        return read_labels(database, bind_table_expression(sources, table, expression) or expression, role)
    except OptionError:
        if table is not None or len({source.table for source in sources}) != 1:
            raise
    return read_expression_values(database, sources, sources[0].table, expression, role)


def read_image_paths(database: Database, sources: list[TableSource], table: str | None) -> dict[int, str]:
    """Map the ids of the images of `table`, or of all images if it is None, to the paths of their files."""
    paths = read_labels(database, f"iif({bind_table_expression(sources, table, None) or 1}, path, NULL)")
    records = read_records(database, list(paths), sources).by_id
    return paths | {image_id: record.path for image_id, record in records.items() if record.path}


def derive_directory_labels(paths: dict[int, str]) -> DirectoryLabels:
    """Return the label and the split of each id in `paths`. train/beach, test/beach and beach/train are one label."""
    directories = {directory: directory.split("/") for directory in map(posixpath.dirname, paths.values())}
    # The splits are at one depth from the images, or else siblings, as in train/beach/1.jpg and test/2.jpg.
    peers = defaultdict[int | tuple[str, ...], list[tuple[str, int]]](list)
    for directory, segments in directories.items():
        for index in range(len(segments)):
            peers[len(segments) - index].append((directory, index))
            peers[tuple(segments[:index])].append((directory, index))
    split_indexes = defaultdict[str, set[int]](set)
    for positions in peers.values():
        names = {directories[directory][index] for directory, index in positions}
        splits = set(filter(get_split_role, names))
        split_positions = [
            (directory, index) for directory, index in positions if directories[directory][index] in splits
        ]
        # The last segment may be a class named "train". It is a split only if all its peers have split names.
        has_subdirectories = any(index < len(directories[directory]) - 1 for directory, index in split_positions)
        if len(splits) > 1 and (has_subdirectories or splits == names):
            for directory, index in split_positions:
                split_indexes[directory].add(index)
    labels = {
        directory: "/".join(
            name for index, name in enumerate(segments) if name and index not in split_indexes.get(directory, ())
        )
        for directory, segments in directories.items()
    }
    split_names = {directory: directories[directory][min(indexes)] for directory, indexes in split_indexes.items()}
    result = DirectoryLabels({}, {})
    for image_id, path in paths.items():
        result.labels[image_id] = labels[directory := posixpath.dirname(path)] or "."
        if directory in split_names:
            result.splits[image_id] = split_names[directory]
    return result


def strip_common_prefix(directories: list[str]) -> list[str]:
    """Remove the leading path segments that all `directories` have in common, keeping at least the last one."""
    paths = [directory.split("/") for directory in directories]
    levels = zip(*(path[:-1] for path in paths), strict=False)
    prefix_length = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return ["/".join(path[prefix_length:]) for path in paths]
