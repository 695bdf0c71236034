"""The paginated gallery, its directory navigation, and the colour families."""

import math
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
from datasette import Response

from datasette_sqlcbir.gallery.directories import GalleryDirectory, suggest_directories
from datasette_sqlcbir.gallery.sort_index import SortIndex, make_natural_sort_key, read_sort_index
from datasette_sqlcbir.gallery.view_models import ImageViewModel, read_view_models
from datasette_sqlcbir.search.filter_form import read_filtered_form_vars, read_unfiltered_form_vars
from datasette_sqlcbir.search.filters import RequestFilter, exclude_stale_images, read_filter, read_matching_ids
from datasette_sqlcbir.warmup import start_warm_up
from datasette_sqlcbir.web.pagination import CursorPage, find_page, resolve_cursor_sort_key
from datasette_sqlcbir.web.request_context import RequestContext, get_http_status
from sqlcbir.arrays import Int64Array
from sqlcbir.errors import CbirError
from sqlcbir.store.database import Database
from sqlcbir.store.images import fetch_expression_rows
from sqlcbir.store.queries import load_query
from sqlcbir.validation import parse_integer

PAGE_SIZE = 120
_MAX_SUBDIRECTORY_LINKS = 40
_MAX_GRAY_CHROMA = 8  # In CIELUV. A mean colour with less chroma has no perceptible hue to sort by.


async def show_gallery(context: RequestContext) -> Response:
    """Render one page of the filtered gallery."""
    start_warm_up()  # Load the kernels while the user browses.
    template_vars: dict[str, Any] = {
        "may_run_sql": await context.may_run_sql(),
        "sort": "newest" if _is_sorted_by_date(context) else None,
    }
    try:
        image_filter = await read_filter(context)
        matching_ids = await read_matching_ids(context, image_filter)
        template_vars |= await context.read(lambda database: _read_page(context, database, image_filter, matching_ids))
        template_vars |= await read_filtered_form_vars(context, matching_ids)
    except CbirError as error:  # Keep the form, so that the user can correct it.
        template_vars |= await read_unfiltered_form_vars(context)
        return await context.render_page("gallery", get_http_status(error), error=str(error), **template_vars)
    return await context.render_page("gallery", filters=image_filter.url_args, **template_vars)


def sort_gallery_ids(context: RequestContext, sort_index: SortIndex, matching_ids: Int64Array | None) -> Int64Array:
    """Return `matching_ids`, or all ids if it is None, in the order of the `sort` argument, with one for each video."""
    ids = sort_index.ids_newest_first if _is_sorted_by_date(context) else sort_index.ids_by_path
    return sort_index.video_groups.select_representatives(
        ids if matching_ids is None else ids[np.isin(ids, matching_ids)]
    )


def _is_sorted_by_date(context: RequestContext) -> bool:
    return context.get_arg("sort") == "newest"


def _read_page(
    context: RequestContext, database: Database, image_filter: RequestFilter, matching_ids: Int64Array | None
) -> dict[str, Any]:
    sort_index, directory = read_sort_index(context.datasette_db, database), image_filter.url_args.get("folder", "")
    ids = sort_gallery_ids(context, sort_index, matching_ids)
    page = _find_page(context, database, sort_index, ids)
    subdirectory_counts = sort_index.count_by_subdirectory(directory, np.isin(sort_index.ids_by_path, ids))

    def make_link_args(display_path: str) -> dict[str, str]:
        other_args = {name: text for name, text in image_filter.url_args.items() if name not in ("folder", "in")}
        return (
            other_args
            | GalleryDirectory(sort_index.path_mapper.to_stored_directory(display_path), display_path).url_args
        )

    path_components = directory.split("/") if directory else []
    return {
        "page": page,
        "images": read_view_models(database, context.visibility, ids[page.indexes].tolist()),
        "breadcrumbs": [
            (
                path_components[depth - 1] if depth else "All directories",
                make_link_args("/".join(path_components[:depth])),
            )
            for depth in range(len(path_components) + 1)
        ],
        "subdirectories": [
            (display_path.rpartition("/")[2], count, make_link_args(display_path))
            for display_path, count in islice(subdirectory_counts.items(), _MAX_SUBDIRECTORY_LINKS)
        ],
        "omitted_subdirectory_count": max(0, len(subdirectory_counts) - _MAX_SUBDIRECTORY_LINKS),
    }


def _find_page(context: RequestContext, database: Database, sort_index: SortIndex, ids: Int64Array) -> CursorPage:
    def read_path_and_date(index: int) -> tuple[str, str]:
        return next(
            iter(database.fetch_rows(load_query("datasette", "select_sort_key_by_id"), (ids.item(index),))), ("", "")
        )

    def get_cursor(index: int) -> str:
        path, date = read_path_and_date(index)
        return f"{ids[index]}:{date if _is_sorted_by_date(context) else sort_index.path_mapper.to_display_path(path)}"

    def make_cursor_predicate(image_id: int, text: str) -> Callable[[int], bool]:
        key = None if _is_sorted_by_date(context) else resolve_cursor_sort_key(database, image_id, text)

        def is_after_cursor(index: int) -> bool:
            path, date = read_path_and_date(index)
            return (date, ids.item(index)) < (text, image_id) if key is None else make_natural_sort_key(path) > key

        return is_after_cursor

    focus_ids = sort_index.video_groups.get_member_ids(parse_integer(context.get_arg("focus") or 0, "focus", 0))
    focus_indexes = np.flatnonzero(np.isin(ids, focus_ids)).tolist()
    return find_page(context, len(ids), PAGE_SIZE, get_cursor, make_cursor_predicate, *focus_indexes[:1])


async def get_directory_suggestions(context: RequestContext) -> Response:
    """Return, as JSON, the directories that match the `q` argument."""
    return context.render_json(
        {"folders": await context.read(lambda database: suggest_directories(context, database, context.get_arg("q")))}
    )


async def show_families(context: RequestContext) -> Response:
    """Render the colour families, each with a cover image and its image count."""
    image_filter = await read_filter(context)

    def read_families(database: Database) -> list[tuple[ImageViewModel, int]]:
        condition, params = exclude_stale_images(database, image_filter)
        sql = load_query("datasette", "select_families").format(condition=condition)
        video_groups = read_sort_index(context.datasette_db, database).video_groups
        id_arrays = (
            video_groups.select_representatives(np.fromstring(id_list, np.int64, sep=","))
            for (id_list,) in fetch_expression_rows(database, sql, condition, params)
        )
        counts = {ids.min().item(): len(ids) for ids in id_arrays}
        return [
            (cover, counts[cover.id])
            for cover in sorted(read_view_models(database, context.visibility, counts), key=_make_hue_sort_key)
        ]

    families = await context.read(read_families, timed=image_filter.has_custom_sql)
    return await context.render_page("families", families=families, filters=image_filter.url_args)


def _make_hue_sort_key(image: ImageViewModel) -> tuple[bool, float]:
    """Return a key that sorts by mean hue, starting at red, followed by the grays from light to dark."""
    total_fraction = sum(color.fraction for color in image.palette) or 1
    chroma = sum(complex(color.u, color.v) * color.fraction for color in image.palette) / total_fraction
    if abs(chroma) < _MAX_GRAY_CHROMA:
        return True, -sum(color.lightness * color.fraction for color in image.palette) / total_fraction
    return False, math.atan2(chroma.imag, chroma.real) % math.tau
