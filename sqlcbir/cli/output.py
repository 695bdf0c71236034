"""Print results to stdout as a table, JSON or CSV, and messages to stderr. User text is escaped for each format."""

import csv
import io
import json
import math
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click

from sqlcbir.errors import OptionError
from sqlcbir.results import format_key

# Control characters, line separators, bidirectional overrides, and surrogates (escaped non-UTF-8 bytes).
_UNPRINTABLE_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# A spreadsheet evaluates a cell with one of these prefixes as a formula.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_MAX_LISTED_TYPES = 8


def add_format_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Add --json and --csv to `command`. It receives `output_format`: "table", "json" or "csv"."""
    settings: dict[str, Any] = {"callback": lambda context, option, value: value or "table"}
    json_option = click.option("--json", "output_format", flag_value="json", help="Print JSON.", **settings)
    csv_option = click.option("--csv", "output_format", flag_value="csv", help="Print CSV.", **settings)
    return json_option(csv_option(command))


def escape_unprintable(text: str) -> str:
    """Return `text` with backslash escapes for the characters that could control a terminal."""
    return _UNPRINTABLE_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_stderr(text: str) -> None:
    """Print `text` to stderr, with control characters escaped."""
    click.echo(
        escape_unprintable(text), file=sys.stderr
    )  # Resolved on each call: a progress bar replaces `sys.stderr`.


def print_json(value: object) -> None:
    """Print `value` as indented JSON. Bytes become hexadecimal strings."""
    click.echo(json.dumps(value, indent=2, default=bytes.hex))


def print_json_array(items: Iterable[dict[str, object]]) -> None:
    """Print `items` as they are produced, as a JSON array with one object on each line."""
    separator = "[\n  "
    for item in items:
        cells = {name: _format_json_cell(value) for name, value in item.items()}
        sys.stdout.write(separator + json.dumps(cells, default=bytes.hex))
        separator = ",\n  "
    click.echo("[]" if separator.startswith("[") else "\n]")


def format_type_counts(counts: Counter[str]) -> str:
    """Format the most common file types in `counts`, as in ".mov (3), .txt (1)". The rest are summed as "others"."""
    listed = counts.most_common(_MAX_LISTED_TYPES)
    other_count = counts.total() - sum(count for _, count in listed)
    return ", ".join(
        f"{file_type} ({count:,})" for file_type, count in listed + [("others", other_count)] * bool(other_count)
    )


def has_line_break(path: str) -> bool:
    """Return True if a program that reads lines would parse `path` as two paths."""
    return "\n" in path or "\r" in path


def print_paths(paths: Sequence[str], output_format: str, null_terminated: bool) -> None:
    """Print `paths` as JSON, as CSV, or one per line. With `null_terminated`, NUL replaces the newline.

    A list for another program has the exact bytes of each file name. If a name in a newline-terminated list contains a
    line break, raise OptionError and print nothing.
    """
    if output_format == "json":
        print_json(paths)
    elif output_format == "csv":
        print_rows(["path"], ([path] for path in paths), output_format)
    elif sys.stdout.isatty() and not null_terminated:
        click.echo("".join(f"{escape_unprintable(path)}\n" for path in paths), nl=False)
    elif not null_terminated and (multiline_path := next(filter(has_line_break, paths), None)):
        raise OptionError(
            f"The name {multiline_path} has a line break in it, so no list was printed. Add -0, or use --json."
        )
    else:
        click.echo(b"".join(os.fsencode(path) + (b"\0" if null_terminated else b"\n") for path in paths), nl=False)


def print_rows(columns: Sequence[str], rows: Iterable[Sequence[object]], output_format: str) -> None:
    """Print `rows` under the names in `columns`. `output_format` is "table", "json" or "csv"."""
    if output_format == "json":
        keys = _make_unique_keys(columns)
        print_json([dict(zip(keys, map(_format_json_cell, row), strict=True)) for row in rows])
    elif output_format == "csv":
        if isinstance(sys.stdout, io.TextIOWrapper):  # CSV is always UTF-8, regardless of the locale.
            sys.stdout.reconfigure(encoding="utf-8")
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(map(_format_csv_cell, columns))
        writer.writerows(map(_format_csv_cell, row) for row in rows)
    else:
        _print_table(columns, list(rows))


def _make_unique_keys(columns: Sequence[str]) -> list[str]:
    """Return `columns` with a numeric suffix on each repeated name, because a JSON object needs unique keys."""
    keys: list[str] = []
    for name in columns:
        key, suffix = name, 1
        while key in keys or (suffix > 1 and key in columns):
            suffix += 1
            key = f"{name}_{suffix}"
        keys.append(key)
    return keys


def _format_json_cell(value: object) -> object:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _format_csv_cell(value: object) -> object:
    if isinstance(value, list):  # A composite key, in the format of --key.
        return json.dumps(value, default=bytes.hex, ensure_ascii=False)
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, str):
        text = "\n".join(map(escape_unprintable, value.split("\n")))
        return f"'{text}" if value.startswith(_FORMULA_PREFIXES) else text
    return value


def _format_table_cell(value: object) -> str:
    if isinstance(value, list):
        return escape_unprintable(format_key(value))
    if isinstance(value, float):
        return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e12 else f"{value:.4g}"
    if isinstance(value, bytes):
        return f"<{len(value):,} bytes>"
    return "" if value is None else escape_unprintable(str(value))


def _print_table(columns: Sequence[str], rows: list[Sequence[object]]) -> None:
    """Print aligned columns without truncating or wrapping. rich's Table does both, and takes 0.3 ms per row."""
    from rich.cells import cell_len

    lines = [[_format_table_cell(value) for value in row] for row in [columns, *rows]]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    numeric_columns = [any(isinstance(row[index], int | float) for row in rows) for index in range(len(columns))]

    def align_cells(line: list[str]) -> str:
        paddings = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = zip(line, paddings, numeric_columns, strict=True)
        return "  ".join(
            padding + cell if is_numeric else cell + padding for cell, padding, is_numeric in cells
        ).rstrip()

    click.secho(align_cells(lines[0]), bold=True)
    if rows:
        click.echo("\n".join(map(align_cells, lines[1:])))
