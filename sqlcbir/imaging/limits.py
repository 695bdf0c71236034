"""Size limits for images. They replace Pillow's limit while this package decodes."""

from sqlcbir.errors import ImageError

# Above a 200 MP phone photo. A decoder allocates four bytes per pixel, so this is about 1 GB.
MAX_PIXELS = 250_000_000
# A baseline JPEG is downscaled during decoding, and is never in memory at full size.
MAX_BASELINE_JPEG_PIXELS = 500_000_000
# Each row has a fixed overhead, so an image one pixel wide is expensive even if its area is small.
MAX_SIDE = 1_000_000
# The size of the largest uncompressed photo within the pixel limit. The file is read into memory.
MAX_FILE_BYTES = 2 << 30
# The most frames that are stored for one video. They are written in one transaction.
MAX_VIDEO_FRAMES = 2000


class ImageTooLargeError(ImageError):
    """An image exceeds the pixel limit or `MAX_SIDE`."""


def require_within_limits(label: str, width: int, height: int, max_pixels: int) -> None:
    """Raise `ImageTooLargeError` if `width` x `height` exceeds `max_pixels` or `MAX_SIDE`. `label` names the image."""
    if width * height > max_pixels:
        limit = f"{max_pixels // 10**6} megapixels"
    elif max(width, height) > MAX_SIDE:
        limit = f"{MAX_SIDE:,} pixels a side"
    else:
        return
    raise ImageTooLargeError(f"{label} is {width} x {height} pixels, over the limit of {limit}. Save a smaller copy.")
