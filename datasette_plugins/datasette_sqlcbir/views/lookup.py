"""`lookup` as JSON, and as an HTML fragment above the search results of an upload."""

from typing import TYPE_CHECKING

from datasette import Response

from datasette_sqlcbir.gallery.view_models import read_view_models
from datasette_sqlcbir.search.filters import RequestFilter, read_filter, read_matching_ids
from datasette_sqlcbir.search.parsed_search import resolve_key_argument
from datasette_sqlcbir.settings import read_settings
from datasette_sqlcbir.web.request_context import FILTER_ARG_NAMES, RequestContext
from datasette_sqlcbir.web.uploads import SMALLEST_CROP, check_image_size, read_body, run_in_decoder_pool
from sqlcbir.dedup.lookup.results import LookupResult, format_unchecked_warning
from sqlcbir.errors import CbirError, OptionError
from sqlcbir.search.feature_index import get_feature_index
from sqlcbir.search.query.parsers import parse_ids
from sqlcbir.store.database import Database

if TYPE_CHECKING:
    from sqlcbir.matching.image_handles import QueryImage

_MAX_DISPLAYED_MATCHES = 8


async def look_up_image(context: RequestContext) -> Response:
    """Look up the posted image, or the stored one that `id` or `key` selects, and return the result as JSON."""
    context.reject_unknown_args(*FILTER_ARG_NAMES, "id", "key", "column")
    image_filter, image_ids = await read_filter(context, hide_trashed=False), await resolve_key_argument(context, "key")
    if context.get_arg("id"):
        image_ids = parse_ids(context.get_arg("id"))
    if (context.request.method == "POST") == bool(image_ids):
        raise OptionError("Either POST an image to look up, or give the id or the key of a stored one.")
    result = await _run_lookup(context, image_filter, image_ids[0] if image_ids else await read_body(context.request))
    return context.render_json(result.as_dict() | _make_warning_fields(result))


async def render_lookup_result(context: RequestContext, image_bytes: bytes) -> str:
    """Look up `image_bytes` and return HTML. The request's filter is ignored, since it could hide a match."""
    try:
        result = await _run_lookup(
            context, RequestFilter([*context.visibility.visible_conditions], {}, {}), image_bytes
        )
    except CbirError as error:  # The search needs a smaller decode, so its results may still be available.
        return await context.render_html("lookup_result", error=str(error))
    matches = {match.id: match for match in result[:_MAX_DISPLAYED_MATCHES]}
    images = await context.read(lambda database: read_view_models(database, context.visibility, matches))
    displayed_matches = [(image, matches[image.id]) for image in images]
    return await context.render_html(
        "lookup_result", result=result, matches=displayed_matches, **_make_warning_fields(result)
    )


async def _run_lookup(context: RequestContext, image_filter: RequestFilter, id_or_bytes: int | bytes) -> LookupResult:
    """Look up a stored image id or encoded image bytes among the images that match `image_filter`."""
    query = (
        id_or_bytes if isinstance(id_or_bytes, int) else await run_in_decoder_pool(lambda: _read_upload(id_or_bytes))
    )
    ids = await read_matching_ids(context, image_filter)

    def find_matches(database: Database) -> LookupResult:
        from sqlcbir.dedup.lookup.pipeline import open_lookup_session

        with open_lookup_session(
            database, get_feature_index(database), read_settings(context.datasette).originals
        ) as lookup:
            if ids is not None:
                lookup.restrict_to_ids(ids)
            if not isinstance(query, int):
                return lookup.find_matches(query)
            context.visibility.require_visible(database, [query])
            return lookup.find_matches_by_id(query)

    return await context.read(find_matches)


def _make_warning_fields(result: LookupResult) -> dict[str, str]:
    return {"note": format_unchecked_warning(result.unchecked)} if result.unchecked and not result.has_photo else {}


def _read_upload(image_bytes: bytes) -> QueryImage:
    from sqlcbir.matching.image_handles import read_query_image

    check_image_size(image_bytes, SMALLEST_CROP)
    return read_query_image(image_bytes).precompute_probes()
