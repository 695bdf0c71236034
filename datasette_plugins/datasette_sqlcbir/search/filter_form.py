"""The template variables of the filter form, which the gallery, the search page and the review share."""

from typing import Any

from datasette_sqlcbir.auth.visibility import may_view_metadata
from datasette_sqlcbir.gallery.facets import FACET_NAMES, count_facets, read_facets
from datasette_sqlcbir.gallery.sort_index import read_sort_index
from datasette_sqlcbir.search.filters import read_filter, read_matching_ids
from datasette_sqlcbir.web.request_context import FILTER_ARG_NAMES, RequestContext
from sqlcbir.arrays import Int64Array
from sqlcbir.store.database import Database
from sqlcbir.store.queries import load_query


async def read_filtered_form_vars(context: RequestContext, matching_ids: Int64Array | None) -> dict[str, Any]:
    """Return the variables with counts that follow the request's filter, whose result is `matching_ids`."""
    # A facet's own value must not restrict its counts, or its other values could not be chosen.
    if selection := {name: value for name in FACET_NAMES if (value := context.get_arg(name))}:
        matching_ids = await _read_ids_without(context, FACET_NAMES)
    return await _read_form_vars(context, matching_ids, selection)


async def read_unfiltered_form_vars(context: RequestContext) -> dict[str, Any]:
    """Return the variables with counts of all visible images, for a form that outlasts changes to the filter."""
    return await _read_form_vars(context, await _read_ids_without(context, FILTER_ARG_NAMES), {})


async def _read_ids_without(context: RequestContext, arg_names: tuple[str, ...]) -> Int64Array | None:
    context = context.replace_args(**dict.fromkeys(arg_names))
    return await read_matching_ids(context, await read_filter(context))


async def _read_form_vars(context: RequestContext, ids: Int64Array | None, selection: dict[str, str]) -> dict[str, Any]:
    def read_vars(database: Database) -> dict[str, Any]:
        if not database.fetch_value(load_query("datasette", "has_metadata_index")):
            return {}
        sort_index = read_sort_index(context.datasette_db, database)
        counted_ids = sort_index.video_groups.select_representatives(sort_index.ids_by_path if ids is None else ids)
        return {"facets": count_facets(read_facets(context.datasette_db, database), counted_ids, selection)}

    if not await may_view_metadata(context.datasette, context.request.actor, context.datasette_db.name):
        return {}
    return await context.read(read_vars)
