"""Caches the results that depend only on the bytes of two files, by their content hashes, in `cbir_comparisons`.

A result is a verdict with its metrics. It may name an item of a file's inventory, but never holds the item's value.
The rows are untrusted: a malformed one is recomputed, and the trash repeats each comparison that a row answered.
"""

import hashlib
import json
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

import numpy as np
import PIL

from sqlcbir.dedup.grouping.comparison_store import ComparisonRow, read_comparisons, write_comparisons
from sqlcbir.dedup.image_loader import StoredImage
from sqlcbir.matching.keypoints.ransac import Matrix
from sqlcbir.store.database import Database

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
_RULE_SOURCE_GLOBS = (
    "matching/**/*.py",
    "imaging/**/*.py",
    "metadata/**/*.py",
    "descriptors/**/*.py",
    "dedup/grouping/*.py",
    "dedup/image_loader.py",
    "filesystem/content.py",
)
_WRITE_INTERVAL_SECONDS = 5
_VERSION_BYTES = 8
_get_field_types = cache(get_type_hints)


def list_rule_sources(package_directory: Path = _PACKAGE_DIRECTORY) -> list[Path]:
    """Return the source files on which a cached result depends."""
    return sorted(path for pattern in _RULE_SOURCE_GLOBS for path in package_directory.glob(pattern))


@cache
def compute_rules_version(package_directory: Path = _PACKAGE_DIRECTORY) -> bytes:
    """Return a digest of the rules' source code and libraries, so that no rule can change without its version."""
    digest = hashlib.sha256(f"{PIL.__version__} {np.__version__}".encode())
    for path in list_rule_sources(package_directory):
        digest.update(path.read_bytes())
    return digest.digest()


type ComparisonRows = dict[tuple[bytes, bytes, str], ComparisonRow]  # By the two hashes and the kind.


class ComparisonCache:
    """The cached results of one run. Without `database` it caches nothing.

    `computed_rows` receives the new results. A later run that is given it reuses them, even if `database` is read-only.
    Only the connection's thread may call the methods that write to `database`. Any thread may call the others.
    """

    def __init__(self, database: Database | None = None, computed_rows: ComparisonRows | None = None) -> None:
        self._database, self._last_write_time = database, time.monotonic()
        self._stored_rows = {row[:3]: row for row in read_comparisons(database)} if database else {}
        self._computed_rows = computed_rows
        self._pending_rows = deque[tuple[int, int, ComparisonRow]]()
        self._hit_keys = set[tuple[bytes | None, bytes | None, str]]()

    def get_or_compute[Result](
        self,
        kind: str,
        first: StoredImage,
        second: StoredImage,
        result_type: type[Result],
        compute: Callable[[], Result | None],
        inputs: bytes = b"",
        is_valid: Callable[[Result], bool] = lambda _: True,
    ) -> Result | None:
        """Return the result of `get_result`, or else that of `compute`, which is cached unless it is None."""
        result = self.get_result(kind, first, second, result_type, inputs, is_valid)
        if result is None and (result := compute()) is not None:
            self.add_result(kind, first, second, result, inputs)
        return result

    def get_result[Result](
        self,
        kind: str,
        first: StoredImage,
        second: StoredImage,
        result_type: type[Result],
        inputs: bytes,
        is_valid: Callable[[Result], bool],
    ) -> Result | None:
        """Return the cached result of `kind` for `first` and `second`, or None.

        `inputs` identifies whatever else the result depends on, and `is_valid` checks a cached result's ranges.
        """
        if (key := self._make_key(kind, first, second)) is None:
            return None
        for rows in self._computed_rows or {}, self._stored_rows:
            if (row := rows.get(key)) and row.version == _compute_version(inputs):
                with suppress(TypeError, ValueError, RecursionError, OverflowError):
                    result: Result = _decode_value(json.loads(row.result), result_type)
                    if is_valid(result):
                        if rows is self._stored_rows:
                            self._hit_keys.add(key)
                        return result
        return None

    def add_result(self, kind: str, first: StoredImage, second: StoredImage, result: object, inputs: bytes) -> None:
        """Cache `result` for `get_result` with the same arguments, in later runs."""
        if key := self._make_key(kind, first, second):
            encoded_result = json.dumps(result, separators=(",", ":"), default=lambda value: value.tolist()).encode()
            row = ComparisonRow(*key, _compute_version(inputs), encoded_result)
            self._pending_rows.append((first.id, second.id, row))
            if self._computed_rows is not None:
                self._computed_rows[key] = row

    def _make_key(self, kind: str, first: StoredImage, second: StoredImage) -> tuple[bytes, bytes, str] | None:
        """Return None, which bypasses the cache, unless both files have the stat signatures of their rows."""
        if self._database and first.hash and second.hash and first.is_current and second.is_current:
            return first.hash, second.hash, kind
        return None

    def has_answered(self, kind: str, first: StoredImage, second: StoredImage) -> bool:
        """Return True if a result of `kind` for `first` and `second` was taken from the database."""
        return (first.hash, second.hash, kind) in self._hit_keys

    def write_periodically(self) -> None:
        """Call `write_pending` every few seconds, so that a killed run loses little work."""
        if time.monotonic() - self._last_write_time > _WRITE_INTERVAL_SECONDS:
            self.write_pending()

    def write_pending(self) -> None:
        """Store the new results if the database is writable now. Otherwise they stay pending."""
        rows = self._pending_rows.copy()
        if self._database and rows and write_comparisons(self._database, rows):
            for _ in rows:
                self._pending_rows.popleft()
        self._last_write_time = time.monotonic()


def _compute_version(inputs: bytes) -> bytes:
    return hashlib.sha256(compute_rules_version() + inputs).digest()[:_VERSION_BYTES]


def _decode_value(value: object, value_type: Any) -> Any:
    """Convert the JSON `value` to `value_type`. Raise `TypeError` or `ValueError` if it has another structure."""
    origin, arguments = get_origin(value_type), get_args(value_type)
    if origin is UnionType:  # Each union is `X | None`.
        return None if value is None else _decode_value(value, arguments[0])
    if origin is Literal:
        return arguments[arguments.index(value)]
    if isinstance(value, list):
        if value_type == Matrix:
            return np.array(_decode_value(value, list[list[float]]))
        if origin is tuple:
            return tuple(map(_decode_value, value, arguments, strict=True))
        if origin is list:
            return [_decode_value(item, arguments[0]) for item in value]
        if hasattr(value_type, "_fields"):
            return value_type(*map(_decode_value, value, _get_field_types(value_type).values(), strict=True))
    elif isinstance(value, str):
        if value_type is str and value.isprintable():
            return value
    elif isinstance(value, int | float) and math.isfinite(value) and issubclass(value_type, int | float):
        return value_type(value)
    raise TypeError(f"Expected {value_type}, got {type(value).__name__}.")
