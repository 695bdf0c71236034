"""Size limits for uploaded images, and the thread pool that decodes them. Uploads are never written to disk."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from datasette import Request

from datasette_sqlcbir.web.request_context import HttpError
from sqlcbir.imaging.crop import Crop
from sqlcbir.imaging.header import read_header

# A phone's 200-megapixel JPEG is 30 to 60 MB.
MAX_BYTES = 100_000_000
# Counts the pixels that the decoder holds in memory: all of a PNG or HEIC, and 1/64 of a typical large JPEG.
# Phones save HEIC of up to 50 megapixels, and panoramas of up to 64.
MAX_DECODED_PIXELS = 70_000_000
# The worst case for decoding: a tiny crop, like a detailed comparison, needs a JPEG at nearly full resolution.
SMALLEST_CROP = Crop(0, 0, 1, 1)

# Separate from Datasette's SQL threads, so that uploads block no page. Two workers bound the memory use.
_decoder_pool = ThreadPoolExecutor(2, thread_name_prefix="sqlcbir-upload")


async def read_body(request: Request) -> bytes:
    """Read the body of `request`, up to `MAX_BYTES`. Datasette's reader has no limit on 0.65, and 2 MB on 1.0."""
    size_error = HttpError(413, f"The upload is over {MAX_BYTES // 10**6} MB. Send a smaller copy of the image.")
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise HttpError(415, "Send the image itself as the body, not a form: curl --data-binary @photo.jpg URL")
    if int(request.headers.get("content-length") or 0) > MAX_BYTES:
        raise size_error
    body = bytearray()
    while True:
        message = await request.receive()
        body += message.get("body", b"")
        if len(body) > MAX_BYTES:
            raise size_error
        if not message.get("more_body"):
            return bytes(body)


def check_image_size(image_bytes: bytes, crop: Crop | None = None) -> None:
    """Raise HttpError if `image_bytes` is empty or too large to decode for `crop`. Only the header is read."""

    if not image_bytes:
        raise HttpError(400, "The request has no body. Send the image: curl --data-binary @photo.jpg URL")
    if len(image_bytes) > MAX_BYTES:
        raise HttpError(413, f"The image is over {MAX_BYTES // 10**6} MB. Send a smaller copy.")
    header = read_header(image_bytes, crop)
    if header.decoded_pixel_count > MAX_DECODED_PIXELS:
        raise HttpError(
            413,
            f"The image is {header.width:,} x {header.height:,}, and this site decodes up to "
            f"{MAX_DECODED_PIXELS // 10**6} megapixels. Send a smaller copy.",
        )


async def run_in_decoder_pool[Result](function: Callable[[], Result]) -> Result:
    """Run `function` in the decoder thread pool, and return its result."""
    return await asyncio.get_running_loop().run_in_executor(_decoder_pool, function)
