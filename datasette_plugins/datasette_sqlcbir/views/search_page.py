"""The search page, and the fragments that are reloaded when its controls change.

The URL holds the entire search state, and only this module parses it. The browser's controls display the resulting
`control_state`.
"""

from contextlib import suppress
from dataclasses import asdict
from typing import Any
from urllib.parse import urlencode

from datasette import Response

from datasette_sqlcbir.database import has_trashed_images
from datasette_sqlcbir.gallery.view_models import read_view_models
from datasette_sqlcbir.search.filter_form import read_unfiltered_form_vars
from datasette_sqlcbir.search.parsed_search import (
    MAX_EXAMPLES,
    MAX_RESULTS,
    ParsedSearch,
    list_search_arg_names,
    parse_search,
    read_example_ids,
)
from datasette_sqlcbir.warmup import start_warm_up
from datasette_sqlcbir.web.request_context import FILTER_ARG_NAMES, RequestContext, get_http_status
from sqlcbir.descriptors.channels.registry import CHANNELS, DEFAULT_W
from sqlcbir.errors import CbirError
from sqlcbir.imaging.crop import parse_crop
from sqlcbir.scoring import clusters
from sqlcbir.scoring.color.query_parser import parse_colors
from sqlcbir.scoring.weights import parse_weights
from sqlcbir.search.query.methods import METHODS, SearchMethod
from sqlcbir.search.query.options import EXPLAIN, METHOD, OPTIONS, TEXT
from sqlcbir.search.query.request import are_weights_used
from sqlcbir.search.stored_channels import list_stored_channels
from sqlcbir.store.database import Database
from sqlcbir.validation import parse_number

RESULTS_PER_PAGE = 40
_PAGE_ONLY_ARGS = dict.fromkeys(("upload", "frame", "tool", "sort"))


async def show_search_page(context: RequestContext) -> Response:
    """Render the search page with its controls and results."""
    start_warm_up()
    status, template_vars = await _run_search(context)
    return await context.render_page(
        "search",
        status,
        channels=[asdict(channel) for channel in CHANNELS],
        optional_channels=await context.read(list_stored_channels),
        default_w=DEFAULT_W,
        methods=METHODS,
        max_examples=MAX_EXAMPLES,
        **await read_unfiltered_form_vars(context),
        **template_vars,
    )


async def show_results(context: RequestContext) -> Response:
    """Render only the query and results fragments."""
    status, template_vars = await _run_search(context)
    return await context.render_page("results", status, **template_vars)


async def _run_search(context: RequestContext) -> tuple[int, dict[str, Any]]:
    """Return the HTTP status and the variables of `cbir_results.html`. After an error the controls remain usable."""
    method = METHODS.get(context.get_arg(METHOD.name), METHODS[METHOD.default])
    template_vars: dict[str, Any] = {"may_run_sql": await context.may_run_sql(), "method": method, "notes": []}
    template_vars |= {"positive_examples": [], "negative_examples": [], "query_image": None}
    status = 200
    try:
        context = await _resolve_examples(_drop_unknown_args(context, template_vars), template_vars)
        search_context = _drop_unsupported_args(context, method, template_vars)
        search = await parse_search(search_context, RESULTS_PER_PAGE, hide_trashed=True)
        context = context.replace_args(**dict.fromkeys(FILTER_ARG_NAMES) | search.filter.url_args)
        template_vars["filters"] = search.filter.url_args
        if not search.is_empty:
            template_vars |= await context.read(
                lambda database: _read_results(search_context, database, search, method),
                timed=search.has_custom_sql,
            )
    except CbirError as error:
        status, template_vars["error"] = get_http_status(error), str(error)
    return status, template_vars | {"control_state": _build_control_state(context, method, template_vars)}


def _drop_unknown_args(context: RequestContext, template_vars: dict[str, Any]) -> RequestContext:
    """Return a context without unknown arguments, which are named in a note. Other sites append some to a link."""
    if unknown_names := context.list_unknown_args((*list_search_arg_names(), *_PAGE_ONLY_ARGS)):
        template_vars["notes"].append(f"Unknown arguments were ignored: {', '.join(unknown_names)}.")
    return context.replace_args(**dict.fromkeys(unknown_names))


async def _resolve_examples(context: RequestContext, template_vars: dict[str, Any]) -> RequestContext:
    """Return a context with record keys replaced by ids, which the controls need, and deleted examples dropped.

    The examples' view models are stored in `template_vars`.
    """
    positive_ids, negative_ids = (await read_example_ids(context)).values()
    images = await context.read(
        lambda database: {
            image.id: image for image in read_view_models(database, context.visibility, positive_ids + negative_ids)
        }
    )
    # If the query is an upload, colours, text or a sketch, all ids are relevance feedback.
    query_id = (
        positive_ids[0] if positive_ids and not (context.get_arg("features") or context.get_arg("tool")) else None
    )
    if missing_ids := set(positive_ids + negative_ids) - images.keys() - {query_id}:
        template_vars["notes"].append(f"Votes were dropped for images that are no longer stored: {len(missing_ids)}.")
    template_vars["positive_examples"], template_vars["negative_examples"] = (
        [images[image_id] for image_id in ids if image_id in images] for ids in (positive_ids, negative_ids)
    )
    template_vars["query_image"] = images.get(query_id or 0)
    id_args = (
        ",".join(str(image_id) for image_id in ids if image_id not in missing_ids)
        for ids in (positive_ids, negative_ids)
    )
    return context.replace_args(key=None, unlike_key=None, column=None, id=next(id_args), unlike_id=next(id_args))


def _drop_unsupported_args(
    context: RequestContext, method: SearchMethod, template_vars: dict[str, Any]
) -> RequestContext:
    """Return a context without the arguments that `method` rejects. The page's URL keeps them for other methods."""
    overrides: dict[str, Any] = {
        name: None
        for name, option in OPTIONS.items()
        if context.get_arg(name) and not (option.is_common or name in method.supported_options)
    }
    max_id_count = 0 if context.get_arg("features") else 1
    if not method.takes_feedback and len(ids := context.get_arg_list("id")) > max_id_count:
        overrides["id"] = ids[:max_id_count]
    if not method.supports_named_weights and context.get_arg("weights") and _parse_scalar_weight(context) is None:
        overrides["weights"] = None
    if overrides and not method.takes_feedback:
        template_vars["notes"].append(
            "This method compares one image. The rest of your search returns when you choose another."
        )
    # The sliders' values stay in the URL while the query has no example image, and apply again when it gets one.
    has_example = any(map(context.get_arg, ("id", "unlike_id", "features")))
    if not (has_example or are_weights_used(context.get_arg("weights") or None, set(filter(context.get_arg, OPTIONS)))):
        overrides["weights"] = None
    return context.replace_args(**overrides)


def _read_results(
    context: RequestContext, database: Database, search: ParsedSearch, method: SearchMethod
) -> dict[str, Any]:
    matches = search.run(database, explain=EXPLAIN.name in method.supported_options)
    images = read_view_models(database, context.visibility, [match.id for match in matches])
    has_more = len(matches) == search.k < MAX_RESULTS
    hide_trashed = 1 if has_trashed_images(database) else None
    database_url = context.datasette.urls.database(context.datasette_db.name)
    return {
        "note": matches.warning,
        "results": list(zip(images, matches, strict=True)),
        "next_k": min(search.k + RESULTS_PER_PAGE, MAX_RESULTS) if has_more else 0,
        "sql_url": f"{database_url}?{urlencode(search.build_sql_page_args(database))}",
        "json_url": context.build_updated_url("search.json", k=search.k, hide_trashed=hide_trashed, **_PAGE_ONLY_ARGS),
    }


def _build_control_state(
    context: RequestContext, method: SearchMethod, template_vars: dict[str, Any]
) -> dict[str, Any]:
    """Return the state of the controls. An invalid value is omitted, and its error is displayed above the results."""
    control_state: dict[str, Any] = {
        "canonicalUrl": context.build_updated_url("search"),
        "method": method.name,
        "supportedOptions": [*method.supported_options, *["named_weights"] * method.supports_named_weights],
        "hasQueryImage": bool(template_vars["query_image"] or context.get_arg("features")),
        "colors": [],
    }
    with suppress(CbirError):
        control_state |= _build_weight_state(context, method)
    with suppress(CbirError):
        control_state["crop"] = parse_crop(context.get_arg("frame") or context.get_arg("crop"))
    with suppress(CbirError):
        control_state["colors"] = [
            {
                "value": color.name or color.hex,
                "hex": color.hex,
                "requestedPercentage": color.fraction and round(100 * color.fraction, 1),
            }
            for color in parse_colors(context.get_arg("color"))
        ]
    return control_state


def _build_weight_state(context: RequestContext, method: SearchMethod) -> dict[str, Any]:
    """Return the normalized channel weights. Unless they include it, text weighs as much as each other query part."""
    scalar_weight = _parse_scalar_weight(context)
    raw_weights: str | float | None = context.get_arg("weights") or None
    if not method.supports_named_weights:
        raw_weights = clusters.DEFAULT_W if scalar_weight is None else scalar_weight
    weights = parse_weights(raw_weights).to_dict()
    has_text_weight = TEXT.name in weights
    if context.get_arg(TEXT.name) and method.supports_named_weights and not has_text_weight:
        has_image = bool(context.get_arg("id") or context.get_arg("features"))
        text_weight = 1 / (1 + has_image + bool(context.get_arg("color")) + bool(context.get_arg("sketch")))
        weights = {name: weight * (1 - text_weight) for name, weight in weights.items()} | {TEXT.name: text_weight}
    return {
        "channelWeights": weights,
        "hasTextWeight": has_text_weight,
        "hasNamedWeights": isinstance(raw_weights, str) and scalar_weight is None,
    }


def _parse_scalar_weight(context: RequestContext) -> float | None:
    """Return the `weights` argument if it is a single number in [0, 1], or else None."""
    with suppress(CbirError):
        return parse_number(context.get_arg("weights"), "weights", 0, 1)
    return None
