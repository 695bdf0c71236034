"""Thumbnails, and the detail page of an image with its regions, centroids and nearest neighbours."""

import math
from typing import Any

import numpy as np
from datasette import Response
from markupsafe import Markup

import sqlcbir
from datasette_sqlcbir.auth.location_guard import LOCATION_HINT, is_guarded
from datasette_sqlcbir.auth.visibility import may_view_metadata
from datasette_sqlcbir.database import get_trash_conditions
from datasette_sqlcbir.gallery.directories import GalleryDirectory
from datasette_sqlcbir.gallery.photo_metadata import read_photo_metadata
from datasette_sqlcbir.gallery.sort_index import read_sort_index
from datasette_sqlcbir.gallery.view_models import ImageViewModel, read_view_model, read_view_models
from datasette_sqlcbir.search.filters import read_filter, read_matching_ids
from datasette_sqlcbir.search.parsed_search import resolve_key_argument
from datasette_sqlcbir.views.gallery import sort_gallery_ids
from datasette_sqlcbir.views.original import find_original, make_image_response
from datasette_sqlcbir.web.data_urls import encode_image_data_url
from datasette_sqlcbir.web.request_context import HttpError, RequestContext
from datasette_sqlcbir.web.uploads import check_image_size, run_in_decoder_pool
from sqlcbir.descriptors.centroids import compute_quadrant_centers
from sqlcbir.descriptors.segmentation import find_regions
from sqlcbir.errors import OptionError
from sqlcbir.filesystem.content import compute_content_hash
from sqlcbir.imaging.decode import decode_image
from sqlcbir.store.database import Database
from sqlcbir.store.display_paths import read_display_path_mapper
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import fetch_compatible_rows
from sqlcbir.validation import parse_integer, parse_number

NEIGHBOR_COUNT = 18
_MAX_FRAME_LINKS = 24
_PLACEHOLDER_SVG = (
    '<svg xmlns="http://www.w3.org/2000/svg" width="120" height="24">'
    '<text y="17" font-family="sans-serif" font-size="13" fill="#666">No picture stored</text></svg>'
)


async def serve_thumbnail(context: RequestContext) -> Response:
    """Serve the thumbnail of the image id in the URL path."""
    return await _serve_thumbnail(context, int(context.request.url_vars["id"]))


async def serve_record_thumbnail(context: RequestContext) -> Response:
    """Serve the thumbnail of the record in `key`, or a placeholder: table cells also link to uningested records."""
    try:
        return await _serve_thumbnail(context, (await resolve_key_argument(context, "key"))[0])
    except OptionError, IndexError:
        return Response(
            _PLACEHOLDER_SVG, status=404, content_type="image/svg+xml", headers={"Cache-Control": "no-cache"}
        )


async def find_by_thumbnail(context: RequestContext) -> Response:
    """Redirect to a search by the image whose thumbnail has the `size` and `hash` arguments.

    Query results without an id link here. This scans all thumbnail sizes, so it runs on a click and not per cell.
    """
    size = parse_integer(context.get_arg("size"), "size", 0)

    def find_images(database: Database) -> list[ImageViewModel]:
        rows = database.fetch_rows(load_query("datasette", "select_thumbnails_by_size"), (size,))
        ids = [image_id for image_id, jpeg in rows if compute_content_hash(jpeg).hex() == context.get_arg("hash")]
        return read_view_models(database, context.visibility, ids)

    if not (images := await context.read(find_images)):
        raise HttpError(404, "That picture is not one of the stored images. Save it, and choose Search by photo.")
    return Response.redirect(context.build_url("search", id=images[0].id))


async def _serve_thumbnail(context: RequestContext, image_id: int) -> Response:
    def read_visible_jpeg(database: Database) -> bytes | None:
        return None if context.visibility.partition_ids(database, [image_id])[1] else _read_jpeg(database, image_id)

    if (jpeg := await context.read(read_visible_jpeg)) is None:
        image = await context.read(lambda database: read_view_model(database, context.visibility, image_id))
        return Response(_render_palette_svg(image), content_type="image/svg+xml", headers={"Cache-Control": "no-cache"})
    return make_image_response(context, jpeg, "JPEG")


async def show_image(context: RequestContext) -> Response:
    """Render the detail page of the image id in the URL path."""
    image_id = int(context.request.url_vars["id"])
    # Previous and Next follow the ids in `among`, or else the filtered gallery.
    sequence_ids = [parse_integer(raw_id, "among", 0) for raw_id in context.get_arg_list("among")]
    matching_ids = None if sequence_ids else await read_matching_ids(context, await read_filter(context))
    shows_metadata = await may_view_metadata(context.datasette, context.request.actor, context.datasette_db.name)

    def read_template_vars(database: Database) -> dict[str, Any]:
        image = read_view_model(database, context.visibility, image_id)
        collection = sqlcbir.Collection(database.connection, register=False)
        where = " AND ".join([*get_trash_conditions(database), *context.visibility.visible_conditions])
        all_matches = collection.search(id=image_id, k=NEIGHBOR_COUNT + 1, explain=True, where=where)
        sort_index = read_sort_index(context.datasette_db, database)
        own_ids = sort_index.video_groups.get_member_ids(image_id)
        matches = [match for match in all_matches if match.id not in own_ids][:NEIGHBOR_COUNT]
        neighbors = list(
            zip(read_view_models(database, context.visibility, [match.id for match in matches]), matches, strict=True)
        )
        ordered_ids = np.array(sequence_ids) if sequence_ids else sort_gallery_ids(context, sort_index, matching_ids)
        # The sequence may have another frame of its video instead.
        indexes = [*np.flatnonzero(ordered_ids == image_id), *np.flatnonzero(np.isin(ordered_ids, own_ids))]
        index = int(indexes[0]) if indexes else None
        return {
            "image": image,
            "original": find_original(context, database, image),
            "directory": GalleryDirectory(
                read_display_path_mapper(database).to_stored_directory(image.directory), image.directory
            ),
            "previous_id": ordered_ids.item(index - 1) if index else None,
            "next_id": ordered_ids.item(index + 1) if index is not None and index + 1 < len(ordered_ids) else None,
            "neighbors": neighbors,
            "photo_metadata": read_photo_metadata(database, image_id) if shows_metadata else {},
            "jpeg": _read_jpeg(database, image_id),
            **_read_video_vars(context, database, image),
        }

    template_vars = await context.read(read_template_vars)
    jpeg = template_vars.pop("jpeg")
    analysis = jpeg and await run_in_decoder_pool(lambda: _analyze_thumbnail(jpeg))
    template_vars["location_hint"] = LOCATION_HINT if is_guarded(context.datasette, context.datasette_db) else None
    return await context.render_page("image", analysis=analysis, **template_vars)


def _read_video_vars(context: RequestContext, database: Database, image: ImageViewModel) -> dict[str, Any]:
    """Return a frame's start time and evenly spaced siblings, or a Live Photo still's first frame."""
    if not image.video:
        rows = fetch_compatible_rows(
            database, load_query("datasette_videos", "select_live_photo_frame_id"), (image.id,)
        )
        return {"live_photo_frame_id": rows[0][0] if rows else None}
    rows = database.fetch_rows(load_query("datasette_videos", "select_frame_ids"), (image.video.id,))
    frame_ids = [frame_id for (frame_id,) in rows[:: math.ceil(len(rows) / _MAX_FRAME_LINKS)]]
    return {
        # A lookup gives a time between the stored frames.
        "start_seconds": parse_number(context.get_arg("t") or image.video.seconds, "t", 0),
        "frames": read_view_models(database, context.visibility, frame_ids),
    }


def _read_jpeg(database: Database, image_id: int) -> bytes | None:
    jpeg = database.fetch_value(load_query("datasette", "select_thumbnail"), (image_id,))
    return jpeg if isinstance(jpeg, bytes) else None


def _analyze_thumbnail(jpeg: bytes) -> dict[str, Any]:
    """Compute the regions and centroids from the thumbnail `jpeg`, since a published database has no original files."""
    from sqlcbir.drawing.regions import paint_regions

    check_image_size(jpeg)
    decoded = decode_image(jpeg)
    height, width = decoded.pixels.shape[:2]
    regions = find_regions(decoded.pixels)
    return {
        "width": width,
        "height": height,
        "region_count": len(regions.area_fractions),
        "regions_url": encode_image_data_url(paint_regions(regions, (3 * width, 3 * height)), "png"),
        "centers": dict(
            zip(("red", "green", "blue"), compute_quadrant_centers(decoded.pixels).round(2).tolist(), strict=True)
        ),
    }


def _render_palette_svg(image: ImageViewModel) -> str:
    """Return an SVG substitute for a missing thumbnail: one stripe per palette colour, as wide as its area fraction."""
    stripes, x_offset = Markup(), 0.0
    for color in image.palette:
        stripes += Markup('<rect x="{}" width="1" height="1" fill="{}"/>').format(x_offset, color.hex)
        x_offset += color.fraction
    return Markup(
        '<svg xmlns="http://www.w3.org/2000/svg" width="{}" height="200" viewBox="0 0 {} 1" '
        'preserveAspectRatio="none">{}</svg>'
    ).format(round(200 * image.aspect_ratio), x_offset or 1, stripes)
