"""Converts the filter arguments of a request into an SQL condition on `cbir_images`."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Any
from unicodedata import normalize

from datasette_sqlcbir.auth.location_guard import LOCATION_HINT
from datasette_sqlcbir.auth.visibility import may_view_metadata
from datasette_sqlcbir.compat import InvalidSql, validate_sql_select
from datasette_sqlcbir.database import get_trash_conditions
from datasette_sqlcbir.gallery.directories import resolve_directory
from datasette_sqlcbir.settings import read_settings
from datasette_sqlcbir.warmup import wait_for_kernels
from datasette_sqlcbir.web.request_context import METADATA_FILTERS, HttpError, RequestContext
from sqlcbir.arrays import Int64Array
from sqlcbir.errors import OptionError
from sqlcbir.search.query.parsers import parse_near
from sqlcbir.store.database import Database
from sqlcbir.store.display_paths import get_directory_bounds
from sqlcbir.store.expressions.extension_columns import METADATA_TABLE
from sqlcbir.store.images import select_ids_where
from sqlcbir.store.linked_tables.records import find_stale_ids, is_source_dropped
from sqlcbir.store.linked_tables.source import TableSource, bind_table_expression, quote_identifier
from sqlcbir.store.queries import load_query
from sqlcbir.validation import parse_integer

BUILTIN_FILTERS = ("folder", "name", "taken_from", "taken_to", "family", *METADATA_FILTERS)
_AND = "\n    AND "


@dataclass(frozen=True)
class RequestFilter:
    """SQL conditions on `cbir_images`, with their parameters."""

    conditions: list[str]
    params: dict[str, Any]
    url_args: dict[str, str]
    """The URL arguments that reproduce this filter, also after later ingests. Empty if the request has none."""

    @property
    def condition(self) -> str | None:
        """The conjunction of `conditions`, or None for all images."""
        return _AND.join(self.conditions) or None

    def to_search_options(self) -> dict[str, Any]:
        """Return the equivalent options of a search, which evaluates `match` and `near` faster than SQL does."""
        options = {name: self.params[name] for name in ("match", "near") if name in self.params}
        replaced_conditions = {load_query("datasette", f"where_{name}") for name in options}
        where = _AND.join(condition for condition in self.conditions if condition not in replaced_conditions)
        return options | ({"where": where, "params": self.params} if where else {})

    @property
    def has_custom_sql(self) -> bool:
        """Whether the filter contains user-supplied SQL."""
        return "where" in self.url_args


async def read_filter(context: RequestContext, *, hide_trashed: bool = True) -> RequestFilter:
    """Build the filter from the request's arguments and the actor's visibility.

    Raise a 403 error if `where` is set and the actor lacks the execute-sql permission.
    """
    params: dict[str, Any] = {}
    url_args = {name: text for name in ("table", "name", "where") if (text := context.get_arg(name))}
    # Not `get_arg`, which strips whitespace: a directory name may end in a space.
    if (requested_path := context.request.args.get("folder", "").strip("/")).strip():
        directory = await context.read(
            lambda database: resolve_directory(context, database, requested_path, context.get_arg("in"))
        )
        url_args |= directory.url_args
        params |= get_directory_bounds(directory.stored_path) if directory.display_path else {}
    if name := url_args.get("name"):
        params |= {
            "name": _make_substring_glob(normalize("NFC", name)),
            "name_apart": _make_substring_glob(normalize("NFD", name)),
        }
    dates = _read_dates(context)
    family = await _read_family(context)
    metadata_args = await _read_metadata_args(context)
    url_args |= metadata_args
    params |= metadata_args | dates | ({"family": family["family"]} if family else {})
    url_args |= dates | {name: str(number) for name, number in family.items()}
    conditions = {name: load_query("datasette", f"where_{name}") for name in BUILTIN_FILTERS if name in params}
    sources = context.visibility.visible_sources
    if name and sources:
        titled_sources = await context.read(
            lambda database: [source for source in sources if source.title and not is_source_dropped(database, source)]
        )
        conditions["name"] = f"({' OR '.join([conditions['name'], *map(_make_title_condition, titled_sources)])})"
    if where := url_args.get("where"):
        if not await context.may_run_sql():
            raise HttpError(403, "An SQL filter needs the execute-sql permission. Filter by directory, name or date.")
        validate_custom_condition(where)
    # The line break ends a trailing comment.
    table_condition = bind_table_expression(sources, url_args.get("table"), f"({where}\n)" if where else None)
    trash_conditions = await context.read(get_trash_conditions) if hide_trashed else []
    all_conditions = *conditions.values(), table_condition, *trash_conditions, *context.visibility.visible_conditions
    return RequestFilter(list(filter(None, all_conditions)), params, url_args)


async def read_matching_ids(context: RequestContext, image_filter: RequestFilter) -> Int64Array | None:
    """Return the ids that match `image_filter`, or None if nothing is filtered.

    The filter runs as a separate query, because the time limit applies only to user-supplied SQL.
    """
    if image_filter.has_custom_sql and "cbir_" in image_filter.url_args["where"].lower():
        await wait_for_kernels()

    def read_ids(database: Database) -> Int64Array | None:
        condition, params = exclude_stale_images(database, image_filter)
        return None if condition == "1" else select_ids_where(database, condition, params)

    return await context.read(read_ids, timed=image_filter.has_custom_sql)


def exclude_stale_images(database: Database, image_filter: RequestFilter) -> tuple[str, dict[str, Any]]:
    """Return the filter's condition and parameters, extended to exclude images without a record, as a search does."""
    if not len(stale_ids := find_stale_ids(database)):
        return image_filter.condition or "1", image_filter.params
    condition = _AND.join([image_filter.condition or "1", load_query("datasette", "where_not_stale")])
    return condition, image_filter.params | {"stale": json.dumps(stale_ids.tolist())}


def validate_custom_condition(condition: str) -> None:
    """Raise OptionError if `condition` violates Datasette's rules for custom SQL, which forbid most pragmas."""
    try:
        validate_sql_select(f"SELECT 1 WHERE {condition}")
    except InvalidSql as error:
        raise OptionError(f"Datasette does not allow this SQL filter. {error}") from None


def is_builtin_condition(condition: str) -> bool:
    """Return True if `condition` consists only of built-in filters, and therefore cannot read other data."""
    builtin_conditions = {
        load_query("datasette", f"where_{name}") for name in (*BUILTIN_FILTERS, "id_in_list", "not_trashed")
    }
    return builtin_conditions.issuperset(condition.split(_AND))


async def _read_metadata_args(context: RequestContext) -> dict[str, str]:
    """Return the request's `METADATA_FILTERS`. Raise a 403 error for values that are private to the actor."""
    metadata_args = {name: text for name in METADATA_FILTERS if (text := context.get_arg(name))}
    if metadata_args and not await may_view_metadata(
        context.datasette, context.request.actor, context.datasette_db.name
    ):
        raise HttpError(403, "This filter needs the view-table permission on cbir_metadata and cbir_keywords.")
    if metadata_args.keys() & {"near", "place"} and not read_settings(context.datasette).location:
        raise HttpError(403, LOCATION_HINT)
    if "near" in metadata_args:
        parse_near(metadata_args["near"])
    if "rating" in metadata_args:
        parse_integer(metadata_args["rating"], "rating", 1, 5)
    if metadata_args and not await context.read(METADATA_TABLE.is_available):
        raise OptionError("This database has no metadata to filter by. Run `sqlcbir ingest DB DIR --metadata`.")
    return metadata_args


def _read_dates(context: RequestContext) -> dict[str, str]:
    dates = {bound: _parse_date(text) for bound in ("taken_from", "taken_to") if (text := context.get_arg(bound))}
    if len(dates) == 2 and dates["taken_from"][: len(dates["taken_to"])] > dates["taken_to"]:
        raise OptionError(f"The dates run backwards, from {dates['taken_from']} until {dates['taken_to']}. Swap them.")
    return dates


def _parse_date(text: str) -> str:
    """Parse a year, month or day, and return it as a prefix of `taken_at`: YYYY, YYYY-MM or YYYY-MM-DD."""
    if match := re.fullmatch(r"([0-9]{4})(?:[-/.:]([0-9]{1,2})(?:[-/.:]([0-9]{1,2}))?)?", text):
        year, month, day = (int(part or 1) for part in match.groups())
        with suppress(ValueError):
            return "-".join(date(year, month, day).isoformat().split("-")[: match.lastindex])
    raise OptionError(f"{text[:40]!r} is not a date. Write a year, a month or a day: 2021, 2021-06 or 2021-06-30.")


async def _read_family(context: RequestContext) -> dict[str, int]:
    """Return the `family` and `of` arguments. Training renumbers families, so the image id in `of` takes precedence."""
    if not context.get_arg("family"):
        return {}
    family = {"family": parse_integer(context.get_arg("family"), "family", 0)}
    member_id = parse_integer(context.get_arg("of") or 0, "of", 0)

    def read_current_code(database: Database) -> Any:
        is_visible = not context.visibility.partition_ids(database, [member_id])[1]
        return (
            database.fetch_value(load_query("datasette", "select_family_by_id"), (member_id,)) if is_visible else None
        )

    return (
        {"family": code, "of": member_id}
        if member_id and (code := await context.read(read_current_code)) is not None
        else family
    )


def _make_title_condition(source: TableSource) -> str:
    title = quote_identifier(str(source.title))
    return source.format_query("filter_by_table", expression=f"{title} GLOB :name OR {title} GLOB :name_apart")


def _make_substring_glob(text: str) -> str:
    """Return a case-insensitive GLOB pattern that matches `text` anywhere. LIKE would ignore only ASCII case."""

    def make_character_class(character: str) -> str:
        cases = {case for case in (character, character.lower(), character.upper()) if len(case) == 1}
        return f"[{''.join(sorted(cases))}]" if len(cases) > 1 or character in "*?[" else character

    return f"*{''.join(map(make_character_class, text))}*"
