"""Serves original images and videos: files that the operator allows, or blobs in tables that the actor may view."""

import asyncio
import os
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import quote

from datasette import Response

from datasette_sqlcbir.gallery.view_models import ImageViewModel, read_view_model
from datasette_sqlcbir.settings import read_settings
from datasette_sqlcbir.web.range_response import RangeResponse
from datasette_sqlcbir.web.request_context import HttpError, RequestContext
from datasette_sqlcbir.web.uploads import run_in_decoder_pool
from datasette_sqlcbir.web.video_files import get_video_media_type, has_stored_content
from sqlcbir.filesystem.content import compute_content_hash
from sqlcbir.filesystem.file_state import FileSignature, FileStat
from sqlcbir.filesystem.paths import escape_file_name, to_absolute_path
from sqlcbir.imaging.decode import convert_to_jpeg
from sqlcbir.imaging.formats import SIGNATURE_BYTES, detect_format_from_content, detect_format_from_name
from sqlcbir.store.database import Database
from sqlcbir.store.queries import load_query

if TYPE_CHECKING:
    from sqlcbir.filesystem.source_files import SourceFile

_BROWSER_FORMATS = ("JPEG", "PNG", "WebP", "AVIF", "GIF", "BMP")
_SUFFIXES = {"JPEG": "jpg", "JPEG XL": "jxl"}
_PRIVATE_VIDEO_REASON = "a video's file can hold its location, which is private here"


@dataclass(frozen=True)
class OriginalLocation:
    """The location of a stored image's bytes. They cannot be read if `unavailable_reason` is set."""

    file: SourceFile | None = None
    stored_hash: bytes | None = None
    full_path: str | None = None  # Set only if the `originals` setting allows the file.
    unavailable_reason: str | None = None
    stored_signature: FileSignature | None = None  # Set only for a video.

    @property
    def video_media_type(self) -> str | None:
        """The media type of a video that may be sent, if browsers play its container."""
        return get_video_media_type(self.file.path) if self.file and self.stored_signature else None


def find_original(context: RequestContext, database: Database, image: ImageViewModel) -> OriginalLocation:
    """Locate the original of `image`, or its video if it is a frame, subject to `originals` and `location`."""
    from sqlcbir.filesystem.source_files import NOT_ALLOWED, TRASHED, SourceFileResolver

    path, size, stored_hash, is_file = database.fetch_rows(load_query("datasette", "select_file_by_id"), (image.id,))[0]
    if image.record and not image.record.path:
        return OriginalLocation(stored_hash=stored_hash)
    settings, stored_signature = read_settings(context.datasette), None
    if image.video:
        stored_hash, *columns = database.fetch_rows(load_query("datasette_videos", "select_file"), (image.video.id,))[0]
        file_stat = FileStat(*columns)
        path, size, stored_signature = file_stat.path, file_stat.size, file_stat.signature
    elif not (image.record or is_file):
        return OriginalLocation(unavailable_reason="it was added as an image, and has no file")
    if image.file_status == "trashed":
        return OriginalLocation(unavailable_reason=TRASHED)
    file_resolver = SourceFileResolver(database.file, settings.originals)
    file_or_reason = file_resolver.resolve_file(path := (image.record and image.record.path) or path, size)
    if file_or_reason == NOT_ALLOWED:
        return OriginalLocation(unavailable_reason=NOT_ALLOWED)
    full_path = escape_file_name(to_absolute_path(path, file_resolver.base_directory))
    if isinstance(file_or_reason, str):
        return OriginalLocation(full_path=full_path, unavailable_reason=file_or_reason)
    # Any track or tag of a video may hold a position, and converting one would take too long.
    if image.video and not settings.location:
        return OriginalLocation(full_path=full_path, unavailable_reason=_PRIVATE_VIDEO_REASON)
    return OriginalLocation(file_or_reason, stored_hash, full_path, stored_signature=stored_signature)


async def serve_original(context: RequestContext) -> Response:
    """Serve the original, as an attachment if `download` is set or browsers do not support its format."""
    image, original, blob = await _locate_original(context)
    if image.video:
        return await _serve_video(context, image, original)
    content, image_format, name = await _read_original(context, image, original, blob)
    headers = _make_disposition_header(context, name, image_format in _BROWSER_FORMATS)
    return make_image_response(context, content, image_format, headers)


async def serve_browser_compatible_image(context: RequestContext) -> Response:
    """Serve the original, converted to JPEG if browsers do not support its format. For a frame, serve its thumbnail."""
    image, original, blob = await _locate_original(context)
    if image.video:
        return Response.redirect(context.build_updated_url(f"thumbnail/{image.id}"))
    content, image_format, name = await _read_original(context, image, original, blob)
    if image_format not in _BROWSER_FORMATS:
        content, image_format = await run_in_decoder_pool(lambda: convert_to_jpeg(content, name)), "JPEG"
    return make_image_response(context, content, image_format)


def make_image_response(
    context: RequestContext, content: bytes, image_format: str, headers: dict[str, str] | None = None
) -> Response:
    """Return a response for the encoded image `content`, with cache headers and any extra `headers`."""
    headers = _make_common_headers(context) | (headers or {})
    media_type = f"image/{image_format.lower()}" if image_format in _BROWSER_FORMATS else "application/octet-stream"
    return Response(content, content_type=media_type, headers=headers | {"Content-Length": str(len(content))})


def _make_common_headers(context: RequestContext) -> dict[str, str]:
    # A URL with `v` includes the content version. The cache is private, because permissions differ by actor.
    cache_control = f"private, max-age={365 * 24 * 3600}" if context.get_arg("v") else "private, no-cache"
    return {"Cache-Control": cache_control, "X-Content-Type-Options": "nosniff"}


def _make_disposition_header(context: RequestContext, name: str, is_supported: bool) -> dict[str, str]:
    disposition = "inline" if is_supported and not context.get_arg("download") else "attachment"
    return {"Content-Disposition": f"{disposition}; filename*=UTF-8''{quote(name, safe='')}"}


async def _locate_original(context: RequestContext) -> tuple[ImageViewModel, OriginalLocation, object]:
    """Return the image whose id is in the URL path, its location, and its record's blob if it has one."""

    def locate_original(database: Database) -> tuple[ImageViewModel, OriginalLocation, object]:
        image = read_view_model(database, context.visibility, int(context.request.url_vars["id"]))
        original = find_original(context, database, image)
        source = image.record.source if image.record and not image.record.path else None
        return (
            image,
            original,
            source and database.fetch_value(source.format_query("select_value_by_image_id"), (image.id,)),
        )

    return await context.read(locate_original)


async def _serve_video(context: RequestContext, image: ImageViewModel, original: OriginalLocation) -> Response:
    """Serve the requested range of the video of the frame `image`. Raise a 404 error unless it may be sent."""
    from sqlcbir.filesystem.source_files import CHANGED

    file, media_type = original.file, original.video_media_type
    if not (file and await has_stored_content(file, original.stored_hash, original.stored_signature)):
        raise HttpError(404, f"The video of image {image.id} cannot be sent: {original.unavailable_reason or CHANGED}.")
    headers = _make_common_headers(context) | _make_disposition_header(context, image.name, bool(media_type))
    etag = (original.stored_hash or b"").hex()
    return RangeResponse(context.request, file, etag, media_type or "application/octet-stream", headers)


async def _read_original(
    context: RequestContext, image: ImageViewModel, original: OriginalLocation, content: object
) -> tuple[bytes, str, str]:
    """Return the bytes, the format and a file name. Raise a 404 error unless the bytes match the stored hash.

    `content` is the record's blob, if there is one.

    Unless the `location` setting is true, a file is converted to a JPEG of its pixels alone. Any part of a container,
    such as a maker note or an embedded video, may hold a position, so removing known fields would not be safe.
    """
    from sqlcbir.filesystem.source_files import CHANGED, read_verified_content

    if file := original.file:
        content = await asyncio.to_thread(read_verified_content, file, original.stored_hash)
    elif not (isinstance(content, bytes) and compute_content_hash(content) == original.stored_hash):
        content = original.unavailable_reason or CHANGED
    if not isinstance(content, bytes) or not (image_format := detect_format_from_content(content[:SIGNATURE_BYTES])):
        raise HttpError(404, f"Image {image.id} cannot be sent: {content if isinstance(content, str) else CHANGED}.")
    name = os.path.basename(original.full_path) if original.full_path else image.name
    if original.file and not read_settings(context.datasette).location:
        jpeg = await run_in_decoder_pool(partial(convert_to_jpeg, content, name))
        return jpeg, "JPEG", f"{os.path.splitext(name)[0]}.jpg"
    return (
        content,
        image_format,
        name if detect_format_from_name(name) else f"{name}.{_SUFFIXES.get(image_format, image_format.lower())}",
    )
