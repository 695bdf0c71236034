"""Parses a search from URL arguments, runs it, and converts it to equivalent SQL."""

import base64
import json
from dataclasses import dataclass
from typing import Any

from datasette_sqlcbir.auth.visibility import Visibility, may_view_table
from datasette_sqlcbir.search.filters import RequestFilter, is_builtin_condition, read_filter, validate_custom_condition
from datasette_sqlcbir.settings import RestrictedModelLoader, read_settings
from datasette_sqlcbir.warmup import pre_encode_text, wait_for_kernels
from datasette_sqlcbir.web.request_context import FILTER_ARG_NAMES, HttpError, RequestContext
from sqlcbir.descriptors.channels.registry import DEFAULT_W
from sqlcbir.descriptors.serialization import blob
from sqlcbir.descriptors.serialization.sections import read_sections
from sqlcbir.errors import FeaturesError, OptionError
from sqlcbir.models.registry import MODEL_CHANNELS, ModelChannel
from sqlcbir.scoring.weights import parse_weights
from sqlcbir.search.executor import find_matches
from sqlcbir.search.feature_index import get_feature_index
from sqlcbir.search.filter import bind_table_value
from sqlcbir.search.query.options import (
    GROUP_BY,
    ID,
    KEY,
    OFFSET,
    OPTIONS,
    QUERY,
    TABLE,
    TEXT,
    UNLIKE,
    UNLIKE_ID,
    UNLIKE_KEY,
    UNLIKE_TEXT,
    K,
    OptionKind,
)
from sqlcbir.search.query.request import QUERY_INPUT_OPTIONS, SearchRequest
from sqlcbir.search.results import Matches
from sqlcbir.store.database import Database
from sqlcbir.store.expressions.extension_columns import bind_extension_columns
from sqlcbir.store.images import has_frames
from sqlcbir.store.linked_tables.records import resolve_keys
from sqlcbir.store.queries import load_query
from sqlcbir.validation import parse_integer

MAX_RESULTS = 1000
MAX_OFFSET = 100_000
MAX_EXAMPLES = 20  # Each example costs one scan of the collection.
# Above this, calling cbir_sim for every row approaches Datasette's default time limit of one second.
_MAX_ROWS_FOR_ORDER_BY = 100_000


@dataclass
class ParsedSearch:
    """A search from a URL, with the filter, models and visibility that restrict it."""

    examples: list[bytes]  # Features blobs, not yet validated.
    k: int
    options: dict[str, Any]  # Raw search options by name; only those that the request sets.
    filter: RequestFilter
    models: RestrictedModelLoader
    visibility: Visibility

    @property
    def is_empty(self) -> bool:
        """Whether the request has no query, such as an example image, a colour or text."""
        return not (self.examples or any(option.name in self.options for option in QUERY_INPUT_OPTIONS))

    @property
    def has_custom_sql(self) -> bool:
        """Whether the filter or the grouping contains user-supplied SQL."""
        return self.filter.has_custom_sql or GROUP_BY.name in self.options

    @property
    def model_channels(self) -> list[ModelChannel]:
        """The model channels that the weights require of an uploaded image."""
        weights = parse_weights(self.options.get("weights")).to_dict()
        # With a text query, the text channel's weight applies to the text and not to the image.
        names = (weights.keys() & MODEL_CHANNELS.keys()) - ({TEXT.name} & self.options.keys())
        return [MODEL_CHANNELS[name] for name in sorted(names) if weights[name]]

    def run(self, database: Database, **extra_options: object) -> Matches:
        """Run the search on `database`. `extra_options` override the request's options."""
        # Unvalidated bytes would be treated as an image, and decoded without the upload limits.
        examples = [blob.validate_blob(example) for example in self.examples]
        for channel in self.model_channels:
            if not all(channel.name in read_sections(example) for example in examples):
                self.models.load(channel)  # Raises the reason that an upload did not get the channel.
        self.visibility.require_visible(database, [*self.options.get("id", []), *self.options.get("unlike_id", [])])
        options = self.options | self.filter.to_search_options() | extra_options
        request = SearchRequest({QUERY.name: examples, K.name: self.k, **options})
        matches = find_matches(database, get_feature_index(database), request, self.models)
        if self.visibility.hidden_conditions:
            matches.left_out = {}  # Its counts include hidden images.
        return matches

    def build_sql_page_args(self, database: Database) -> dict[str, Any]:
        """Return the URL arguments of a Datasette query page that yields the same ids and scores."""
        ids = self.options.get("id", [])
        is_simple = len(ids) == 1 and not self.examples and self.options.keys() <= {"id", "weights"}
        # Unlike cbir_sim, a search verifies that each image's record still contains it, and groups a video's frames.
        is_simple &= not (self.visibility.visible_sources or self.visibility.hidden_conditions or has_frames(database))
        if (
            is_simple
            and (database.fetch_value(load_query("datasette", "select_max_id")) or 0) <= _MAX_ROWS_FOR_ORDER_BY
        ):
            sql = load_query("datasette", "search_via_order_by").format(condition=self.filter.condition or "1")
            sql = bind_extension_columns(database, sql, self.filter.condition or "")
            weights = self.options.get("weights", DEFAULT_W)
            return {"sql": sql, "id": ids[0], "weights": weights, "k": self.k, **self.filter.params}
        options, options_sql, params = self.options | self.filter.to_search_options(), ":options", {}
        if self.examples:
            options["like"] = [example.hex() for example in self.examples]
        if self.filter.condition and not is_builtin_condition(self.filter.condition):
            # Without execute-sql, cbir_search_json rejects custom SQL, so the query passes it the matching ids.
            options |= {"where": load_query("datasette", "where_id_in_list"), "params": {}}
            options_sql = load_query("datasette", "options_with_id_list").format(condition=self.filter.condition)
            params = self.filter.params
        sql = load_query("datasette", "search_via_json").format(options=options_sql)
        sql = bind_extension_columns(database, sql, self.filter.condition or "")
        return {"sql": sql, "k": self.k, "options": json.dumps(options, default=bytes.hex), **params}


def list_search_arg_names() -> list[str]:
    """Return the URL arguments that `parse_search` reads. A URL has `features` for images, and no SQL parameters."""
    names = [name for name, option in OPTIONS.items() if option.kind not in (OptionKind.IMAGES, OptionKind.PARAMS)]
    return [*names, *FILTER_ARG_NAMES, "features", "column"]


async def parse_search(context: RequestContext, default_k: int, *, hide_trashed: bool) -> ParsedSearch:
    """Parse the request's search. `default_k` is the number of results if the `k` argument is absent.

    Example images come from `features` or an upload, and conditions from `read_filter`. Other options pass through.
    """
    if context.get_arg(UNLIKE.name):  # Ignoring it would silently change the results.
        raise OptionError("An address cannot hold an image as unlike. Give unlike_id, with the id of a stored one.")
    options: dict[str, Any] = await read_example_ids(context)
    for name, option in OPTIONS.items():
        if name in FILTER_ARG_NAMES:
            continue
        if option.kind is OptionKind.RAW_IMAGE:
            options[name] = _decode_base64(context.get_arg(name))
        elif option.kind is OptionKind.FLAG:
            options[name] = option.parse(context.get_arg(name) or 0)
        elif option.kind in (OptionKind.VALUE, OptionKind.COMMA_SEPARATED, OptionKind.NAMED_ARRAYS) and option is not K:
            options[name] = context.get_arg(name)
    options[OFFSET.name] = parse_integer(options[OFFSET.name] or 0, "offset", 0, MAX_OFFSET)
    for query_text in filter(None, (options[TEXT.name], options[UNLIKE_TEXT.name])):
        await pre_encode_text(context, query_text)
    image_filter = await read_filter(context, hide_trashed=hide_trashed)
    options[GROUP_BY.name] = await _read_group_expression(context)
    if image_filter.has_custom_sql or options[GROUP_BY.name]:
        await wait_for_kernels()  # Otherwise loading them would count against the filter's time limit.
    return ParsedSearch(
        examples=[_decode_base64(text) for text in _check_example_count("features", context.get_arg_list("features"))],
        k=parse_integer(context.get_arg("k") or default_k, "k", 1, MAX_RESULTS),
        options={name: value for name, value in options.items() if value},
        filter=image_filter,
        models=read_settings(context.datasette).models,
        visibility=context.visibility,
    )


async def _read_group_expression(context: RequestContext) -> str | None:
    """Return the `group_by` argument, bound to `table`. Raise a 403 error if the actor may not run custom SQL."""
    if not (expression := context.get_arg(GROUP_BY.name)):
        return None
    if not await context.may_run_sql():
        raise HttpError(403, "group_by is SQL, so it needs the execute-sql permission. Sign in, or leave it out.")
    validate_custom_condition(expression)
    sources, table = context.visibility.visible_sources, context.get_arg(TABLE.name) or None
    return await context.read(
        lambda database: bind_table_value(database, sources, table, expression, {}, "grouping"), timed=True
    )


async def read_example_ids(context: RequestContext) -> dict[str, list[int]]:
    """Return the positive (`id`) and negative (`unlike_id`) example ids, including those specified by record key."""
    examples = {}
    for id_option, key_option in (ID, KEY), (UNLIKE_ID, UNLIKE_KEY):
        _check_example_count(key_option.name, context.request.args.getlist(key_option.name))
        image_ids = [
            parse_integer(value, id_option.name, 0)
            for value in _check_example_count(id_option.name, context.get_arg_list(id_option.name))
        ]
        examples[id_option.name] = image_ids + await resolve_key_argument(context, key_option.name)
    return examples


def encode_features(features: bytes) -> str:
    """Encode a features blob as unpadded URL-safe base64, for the `features` argument."""
    return base64.urlsafe_b64encode(features).decode().rstrip("=")


def _decode_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text.replace("-", "+").replace("_", "/") + "==")
    except ValueError:
        raise FeaturesError("This address is cut short. Upload the image or paint the sketch again.") from None


def _check_example_count(name: str, values: list[str]) -> list[str]:
    """Return `values`, the values of the argument `name`. Raise OptionError if there are over `MAX_EXAMPLES`."""
    if len(values) > MAX_EXAMPLES:
        raise OptionError(f"Expected at most {MAX_EXAMPLES} values for {name}, got {len(values)}.")
    return values


async def resolve_key_argument(context: RequestContext, arg_name: str) -> list[int]:
    """Return the image ids of the record keys in the argument `arg_name`, within `table` and `column` if set."""
    # A key may contain commas or end in a space, so the values are neither split nor stripped.
    keys = [key for key in context.request.args.getlist(arg_name) if key]
    column, table = context.request.args.get("column"), context.get_arg("table") or None
    sources = [source for source in context.visibility.visible_sources if column in (None, "", source.column)]
    if not keys:
        return []
    may_view_failures = await may_view_table(
        context.datasette, context.request.actor, context.datasette_db.name, "cbir_failures"
    )

    def read_ids(database: Database) -> list[int]:
        return [
            image_id
            for key in keys
            for image_id in resolve_keys(database, sources, table, key, explain_failures=may_view_failures)
        ]

    return await context.read(read_ids)
