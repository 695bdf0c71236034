"""The JSON API for searches and uploads."""

import asyncio
from typing import Any

from datasette import Response

from datasette_sqlcbir.search.parsed_search import encode_features, list_search_arg_names, parse_search
from datasette_sqlcbir.settings import read_settings
from datasette_sqlcbir.views.lookup import render_lookup_result
from datasette_sqlcbir.web.data_urls import encode_image_data_url
from datasette_sqlcbir.web.request_context import RequestContext
from datasette_sqlcbir.web.uploads import check_image_size, read_body, run_in_decoder_pool
from sqlcbir.errors import OptionError
from sqlcbir.imaging.crop import parse_crop
from sqlcbir.imaging.decode import decode_image
from sqlcbir.models.features import compute_features
from sqlcbir.models.loader import ModelLoader
from sqlcbir.models.registry import MODEL_CHANNELS, ModelChannel
from sqlcbir.search.query.options import K
from sqlcbir.search.stored_channels import list_stored_channels

PREVIEW_SIDE = 768


async def search_images(context: RequestContext) -> Response:
    """Run the search in the URL, with the posted image as an example if there is one, and return JSON."""
    search = await parse_search(context, K.default, hide_trashed=context.get_arg("hide_trashed") == "1")
    context.reject_unknown_args(*list_search_arg_names(), "hide_trashed")
    response_fields: dict[str, Any] = {}
    if context.request.method == "POST":
        image_bytes = await read_body(context.request)
        crop = search.options.pop("crop", None)
        upload_features = await run_in_decoder_pool(
            lambda: _extract_features(image_bytes, crop, search.model_channels, search.models)
        )
        search.examples.insert(0, upload_features)
        response_fields["features"] = encode_features(upload_features)
    if search.is_empty:
        raise OptionError("There is nothing to search by. Give id, text, color or features, or POST an image.")
    matches = await context.read(search.run, timed=search.has_custom_sql)
    if matches.left_out:
        response_fields |= {"left_out": matches.left_out, "note": matches.warning}
    return context.render_json({"matches": [match.as_dict() for match in matches], **response_fields})


async def extract_upload_features(context: RequestContext) -> Response:
    """Return an upload's features and a JPEG preview, since browsers cannot display every format (HEIC, TIFF)."""
    context.reject_unknown_args("crop", "verdict")
    image_bytes = await read_body(context.request)
    models = read_settings(context.datasette).models
    stored_names = {channel.name for channel in await context.read(list_stored_channels)}

    def process_upload() -> dict[str, Any]:
        # Extract every available channel, so that changing the weights needs no new upload.
        channels = [item for name, item in MODEL_CHANNELS.items() if name in stored_names and models.is_available(item)]
        features = _extract_features(image_bytes, context.get_arg("crop") or None, channels, models)
        decoded = decode_image(image_bytes, preview_side=PREVIEW_SIDE)
        preview = decoded.preview.copy()
        preview.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
        size = {"width": decoded.width, "height": decoded.height}
        return {"features": encode_features(features), "preview": encode_image_data_url(preview, "jpeg"), **size}

    if not context.get_arg("verdict"):
        return context.render_json(await run_in_decoder_pool(process_upload))
    response_fields, html = await asyncio.gather(
        run_in_decoder_pool(process_upload), render_lookup_result(context, image_bytes)
    )
    return context.render_json(response_fields | {"verdict": html})


def _extract_features(image_bytes: bytes, crop: str | None, channels: list[ModelChannel], models: ModelLoader) -> bytes:
    check_image_size(image_bytes, parse_crop(crop) if crop else None)
    return compute_features(image_bytes, crop, channels, models)
