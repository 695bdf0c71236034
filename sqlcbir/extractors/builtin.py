"""The functions of the `thumbnails`, `keypoints` and `quality` extractors."""

from sqlcbir.arrays import UInt8Array
from sqlcbir.descriptors.keypoints.extract import extract_keypoints, prepare_detector_input
from sqlcbir.descriptors.quality import measure_quality
from sqlcbir.extractors.image_input import ImageInput
from sqlcbir.extractors.registry import ExtractedRows
from sqlcbir.imaging.decode import encode_thumbnail


def extract_thumbnail(image: ImageInput) -> ExtractedRows:
    """Return the row with the JPEG thumbnail of `image`."""
    return {"cbir_thumbnails": [(encode_thumbnail(image.decoded),)]}


def prepare_keypoint_input(image: ImageInput) -> UInt8Array:
    """Return the luma of `image` at the detector's resolution: uint8 (height, width)."""
    return prepare_detector_input(image.preview)


def detect_keypoints(luma: UInt8Array) -> ExtractedRows:
    """Return the row with the keypoints blob of `luma`."""
    return {"cbir_keypoints": [(extract_keypoints(luma),)]}


def extract_quality(image: ImageInput) -> ExtractedRows:
    """Return the row with the sharpness, brightness and contrast of `image`."""
    return {"cbir_quality": [tuple(measure_quality(image.preview, image.is_preview_downscaled))]}
