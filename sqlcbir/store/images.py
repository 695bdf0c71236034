"""Reads image columns by id, and evaluates the user's SQL filters and labels."""

import json
import sqlite3
from collections.abc import Sequence
from typing import Any

import numpy as np

from sqlcbir.arrays import Int64Array
from sqlcbir.errors import DatabaseError, OptionError
from sqlcbir.store.database import Database, Row, SqlParams, get_result_code
from sqlcbir.store.expressions.extension_columns import (
    bind_extension_columns,
    explain_unknown_column,
    make_quoting_probe,
)
from sqlcbir.store.image_record import FileStatus
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import fetch_compatible_rows

_EXAMPLES_BY_ROLE = {
    "split": "iif(id % 5, 'train', 'test')",
    "filter": "width > 1000 AND path LIKE 'trips/%'",
    "label": "taken_at",
    "grouping": "date(taken_at) or make || model",
    "sort key": "taken_at",
}


def parse_ids(joined_ids: str | None) -> Int64Array:
    """Parse the result of `group_concat(id)` into a sorted array. That is much faster than fetching one row per id."""
    return np.sort(np.fromstring(joined_ids or "", np.int64, sep=","))


def read_feature_rows(database: Database, image_ids: Sequence[int]) -> list[Row]:
    """Return (id, features) for each of `image_ids` that exists, in id order."""
    return database.fetch_rows(load_query("images", "select_features"), (json.dumps(image_ids),))


def read_paths(database: Database, image_ids: Sequence[int]) -> dict[int, str]:
    """Map each of `image_ids` that exists to its stored path."""
    return dict(database.fetch_rows(load_query("images", "select_paths"), (json.dumps(image_ids),)))


def read_path_fields(
    database: Database, image_ids: Sequence[int], format_version: int, may_have_frames: bool = True
) -> dict[int, dict[str, Any]]:
    """Map each id in `image_ids` to its `path` and `file_status`, and a frame's also to its `video` and `seconds`.

    `format_version` is that of `database`. Setting `may_have_frames` to False saves a query.
    """
    arguments = (json.dumps(image_ids),), format_version
    rows = fetch_compatible_rows(database, load_query("images", "select_path_fields"), *arguments)
    fields_by_id = {image_id: {"path": path, "file_status": status} for image_id, path, status in rows}
    frames = read_frames(database, list(fields_by_id), format_version) if may_have_frames else {}
    for image_id, (video, seconds) in frames.items():
        fields_by_id[image_id] |= {"video": video, "seconds": seconds}
    return fields_by_id


def has_frames(database: Database, format_version: int | None = None) -> bool:
    """Return True if any image is a frame of a video."""
    return bool(fetch_compatible_rows(database, load_query("images", "has_frames"), (), format_version))


def read_frames(
    database: Database, image_ids: Sequence[int], format_version: int | None = None
) -> dict[int, tuple[str, float]]:
    """Map each of `image_ids` that is a frame to the stored path of its video, and its time in seconds."""
    sql = load_query("images", "select_frame_fields")
    rows = fetch_compatible_rows(database, sql, (json.dumps(image_ids),), format_version)
    return {image_id: (video, seconds) for image_id, video, seconds in rows}


def read_statuses(database: Database, image_ids: Sequence[int]) -> dict[int, FileStatus]:
    """Map each of `image_ids` whose file is not available at its path to its `file_status`."""
    return dict(fetch_compatible_rows(database, load_query("images", "select_statuses"), (json.dumps(image_ids),)))


def read_thumbnail(database: Database, image_id: int) -> tuple[bytes, int, int] | None:
    """Return the JPEG thumbnail of `image_id` with the width and height of the original, or None."""
    rows = database.fetch_rows(load_query("images", "select_thumbnail"), (image_id,))
    return rows[0] if rows else None


def select_ids_by_vq_code(database: Database, vq_code: int | None) -> Int64Array:
    """Return the sorted ids of the images with `vq_code`. None selects the images without a code."""
    return parse_ids(database.fetch_value(load_query("images", "select_ids_by_vq_code"), (vq_code,)))


def select_ids_where(
    database: Database,
    where: str,
    params: SqlParams,
    candidate_ids: Int64Array | None = None,
    table_sql: str = "cbir_images",
) -> Int64Array:
    """Return the sorted ids of the images that satisfy the user's SQL condition `where`, with `params`.

    `candidate_ids` restricts the result. `table_sql` is a table or subquery that replaces `cbir_images`.
    """
    sql = load_query("images", "select_ids_where").format(
        table_sql=table_sql, id_restriction=_format_id_restriction(candidate_ids), where=where
    )
    rows = fetch_expression_rows(database, sql, where, params)
    if len(rows) != 1:
        raise OptionError("The filter must be one SQL condition, with balanced parentheses.")
    ((id_list,),) = rows
    return parse_ids(id_list)


def is_filter_indexed(database: Database, where: str, params: SqlParams, table_sql: str) -> bool:
    """Return True if the query plan for `where` over `table_sql` has no full scan.

    SQLite does not guarantee the text of its plans, so only the speed of a search may depend on this.
    """
    sql = load_query("images", "select_ids_where").format(table_sql=table_sql, id_restriction="1", where=where)
    plan = fetch_expression_rows(database, sql, where, params, prefix="EXPLAIN QUERY PLAN ")
    return not any(detail.startswith("SCAN") for _, _, _, detail in plan)


def read_labels(database: Database, label: str, role: str = "label") -> dict[int, Any]:
    """Map each image id to its value of the user's SQL expression `label`, unless that is NULL. Errors cite `role`."""
    rows = fetch_expression_rows(database, load_query("images", "select_labels").format(label=label), label, (), role)
    return {image_id: value for image_id, value in rows if value is not None}


def select_groups(
    database: Database, expression: str, params: SqlParams, table_sql: str, candidate_ids: Int64Array | None = None
) -> tuple[Int64Array, list[int]]:
    """Group the rows of `table_sql` by the user's `expression`, and return the groups' ids, concatenated, and sizes.

    NULL values and groups of one image are omitted. `candidate_ids` restricts the rows.
    """
    sql = load_query("images", "select_groups").format(
        table_sql=table_sql, id_restriction=_format_id_restriction(candidate_ids), expression=expression
    )
    rows = fetch_expression_rows(database, sql, expression, params, "grouping")
    return np.fromstring(",".join(ids for _, ids in rows), np.int64, sep=","), [size for size, _ in rows]


def select_sorted_ids(
    database: Database, expression: str, params: SqlParams, descending: bool, candidate_ids: Int64Array | None
) -> Int64Array:
    """Return `candidate_ids`, or all ids, sorted by the user's `expression` and then by id. NULL values come last."""
    sql = load_query("images", "select_sorted_ids").format(
        id_restriction=_format_id_restriction(candidate_ids),
        expression=expression,
        direction="DESC" if descending else "ASC",
    )
    return np.array(fetch_expression_rows(database, sql, expression, params, "sort key"), np.int64).ravel()


def _format_id_restriction(ids: Int64Array | None) -> str:
    """Return a condition that selects `ids`, or all images. They are inlined, so that they take no parameter name."""
    return "1" if ids is None else f"cbir_images.id IN ({','.join(map(str, ids.tolist()))})"


def fetch_expression_rows(
    database: Database, sql: str, expression: str, params: SqlParams, role: str = "filter", prefix: str = ""
) -> list[Row]:
    """Execute `prefix` and the SELECT statement `sql`, which embeds the user's `expression` over `cbir_images`.

    The expression may name extension columns. If it is invalid, an `OptionError` refers to it by its `role`.
    """
    hint = f"Write one SQL expression over cbir_images, such as {_EXAMPLES_BY_ROLE[role]}."
    sql = bind_extension_columns(database, sql, expression)
    try:
        # apsw would run a second statement.
        if ";" in sql and any(
            sqlite3.complete_statement(sql[: index + 1]) for index, character in enumerate(sql) if character == ";"
        ):
            raise OptionError(f"it has a semicolon. {hint}")
        if probe := make_quoting_probe(sql):
            database.execute(probe, params)
        return database.fetch_rows(prefix + sql, params)
    except DatabaseError as error:
        if get_result_code(error.__cause__) not in (None, sqlite3.SQLITE_ERROR):
            raise
        message = str(error.__cause__).rstrip(".")
        if unavailable_error := explain_unknown_column(database, message):
            raise unavailable_error from error
        raise OptionError(f"The {role} cannot be used: {message}. {hint}") from error
    except KeyError as error:
        raise OptionError(f"The {role} uses the parameter {error}, which has no value.") from error
    except (TypeError, ValueError, OverflowError) as error:
        raise OptionError(f"The {role} cannot be used: {error}") from error
