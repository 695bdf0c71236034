"""The registry of model channels. Each channel's options, settings and UI controls are derived from its entry."""

from collections.abc import Mapping
from dataclasses import dataclass

from sqlcbir.descriptors.channels.registry import MEAN_UNRELATED_DISTANCE, Channel, DistanceMetric


@dataclass(frozen=True, kw_only=True)
class ModelChannel(Channel):
    """A channel that a pretrained model computes. The pip extra with the channel's name installs its `libraries`."""

    purpose: str
    """The channel's use, as shown in `--help`."""
    encoder: str
    """Its `loader.ModelEncoder` class, as "module:Class". The `libraries` are imported only with that module."""
    libraries: tuple[str, ...]
    repository: str
    revision: str
    """The pinned commit on the Hugging Face Hub, so that a later upload never changes the embeddings."""
    megabytes: int
    signature_tensor: str
    """The name of a tensor that only this model has, which identifies its checkpoint."""
    auxiliary_files: tuple[str, ...] = ()
    """The names of the files that the model needs in addition to its weights."""
    allows_int8: bool = False
    """Whether ingest may run the model in 8 bits on a CPU, because that was measured to preserve its quality."""


MODEL_CHANNELS = {
    channel.name: channel
    for channel in [
        ModelChannel(
            "subject",
            size=384,
            # 8,600 is the mean distance between photos of different classes, to within 1% on both Wang and Caltech.
            scale=round(8600 / MEAN_UNRELATED_DISTANCE),
            display_color="#8e5bc7",
            purpose="what a photo shows",
            encoder="sqlcbir.models.dinov2:Dinov2Encoder",
            libraries=("huggingface_hub", "ml_dtypes", "safetensors"),
            repository="facebook/dinov2-small",
            revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
            megabytes=88,
            signature_tensor="encoder.layer.0.layer_scale1.lambda1",
        ),
        ModelChannel(
            "text",
            size=384,
            # 6,000 is the mean distance between photos of different classes.
            scale=round(6000 / MEAN_UNRELATED_DISTANCE),
            metric=DistanceMetric.SQUARED_L2_UINT4,
            display_color="#4c9a2a",
            purpose="search by description",
            encoder="sqlcbir.models.siglip:SiglipEncoder",
            libraries=("huggingface_hub", "ml_dtypes", "safetensors", "sentencepiece"),
            repository="google/siglip2-base-patch16-224",
            revision="75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
            megabytes=1505,
            signature_tensor="vision_model.head.probe",
            auxiliary_files=("tokenizer.model",),
            allows_int8=True,
        ),
    ]
}
# The channel that text queries are scored against, and the bytes of its tag that identify the text tower.
TEXT_CHANNEL = MODEL_CHANNELS["text"]
TEXT_TOWER_TAG_SLICE = slice(4, 8)


def select_model_channels(flags: Mapping[str, object]) -> list[ModelChannel]:
    """Return the model channels whose names map to a true value in `flags`."""
    return [channel for name, channel in MODEL_CHANNELS.items() if flags.get(name)]
