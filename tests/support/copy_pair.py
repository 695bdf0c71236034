"""The bytes of a JPEG file and of its resized copy."""

from tests.support.synthetic_images import encode_to_bytes, make_textured_image

JPEG = encode_to_bytes(make_textured_image(1), "JPEG", quality=92)
SMALL_JPEG = encode_to_bytes(make_textured_image(1).reduce(2), "JPEG", quality=92)
