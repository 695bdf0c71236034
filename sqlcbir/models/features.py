"""Computes the features blob of an image, including any model channels."""

from collections.abc import Sequence

from sqlcbir.descriptors.extract import extract_features
from sqlcbir.descriptors.serialization import blob
from sqlcbir.descriptors.serialization.sections import update_sections
from sqlcbir.errors import OptionError
from sqlcbir.imaging.crop import parse_crop
from sqlcbir.imaging.decode import ImageSource, decode_image
from sqlcbir.models.loader import ModelLoader
from sqlcbir.models.preprocessing import MODEL_PREVIEW_SIDE
from sqlcbir.models.registry import ModelChannel, select_model_channels
from sqlcbir.validation import reject_unknown_keywords


@reject_unknown_keywords
def features(
    image: ImageSource,
    *,
    crop: str | Sequence[float] | None = None,
    subject: bool = False,
    text: bool = False,
) -> bytes:
    """Return the features blob of `image`: a path, encoded bytes, a PIL image or an array.

    Args:
        crop: The region to use, as "X,Y,W,H" or four numbers, in pixels after EXIF orientation.
        subject: Add the `subject` channel, which needs its model.
        text: Add the `text` channel, which text queries are scored against.
    """
    return compute_features(image, crop, select_model_channels({"subject": subject, "text": text}), ModelLoader())


def compute_features(
    image: ImageSource, crop: str | Sequence[float] | None, channels: Sequence[ModelChannel], models: ModelLoader
) -> bytes:
    """Return the features blob of `image` or of its `crop`, with a section for each of `channels`.

    If `image` is already a features blob, it is validated and returned unchanged. `models` never downloads here.
    """
    if blob.is_features(image):
        if crop is not None:
            raise OptionError("Features cannot be cropped. Pass the image itself, or its id.")
        return blob.validate_blob(image)
    parsed_crop = None if crop is None else parse_crop(crop)
    decoded = decode_image(image, crop=parsed_crop, preview_side=MODEL_PREVIEW_SIDE if channels else None)
    features_blob = extract_features(decoded.pixels)
    for channel in channels:
        encoder = models.load(channel)
        features_blob = update_sections(
            features_blob, {channel.name: encoder.embed([encoder.preprocess(decoded.preview)])[0]}
        )
    return features_blob
