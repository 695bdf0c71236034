"""Selects and loads model encoders. A model's libraries are imported only when it is loaded."""

import os
import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Protocol, cast

from sqlcbir.errors import ModelError
from sqlcbir.models.checkpoints import (
    WEIGHTS_FILE_NAME,
    ModelPath,
    identify_checkpoint,
    locate_hub_checkpoint,
    make_absolute,
)
from sqlcbir.models.registry import TEXT_CHANNEL, ModelChannel

if TYPE_CHECKING:
    from PIL import Image

    from sqlcbir.arrays import Float32Array
    from sqlcbir.models.preprocessing import Preprocessor
    from sqlcbir.models.transformer import Backend

type ModelPaths = ModelPath | Iterable[ModelPath] | None

_load_lock = threading.Lock()


class ModelEncoder(Hashable, Protocol):
    """A loaded model. Its constructor takes the checkpoint's directory."""

    @property
    def tag(self) -> bytes:
        """Eight bytes that identify the weights and the `settings`."""

    @property
    def settings(self) -> Mapping[str, Any]:
        """Every parameter, other than the weights, that affects the channel's bytes."""

    @property
    def preprocess(self) -> Preprocessor:
        """The function from a decoded preview to the model input.

        It is pickled for the worker processes, so it must not refer to the encoder or to a model's library.
        """

    def embed(self, model_inputs: Sequence[Image.Image], backend: Backend = ...) -> list[bytes]:
        """Return the blob section for each of `model_inputs`: the tag followed by the channel's bytes.

        `backend` defaults to the CPU. It changes the bytes only by rounding.
        """


class TextModelEncoder(ModelEncoder, Protocol):
    """The encoder of the `text` channel, which also embeds text."""

    @property
    def text_tower_tag(self) -> bytes:
        """The part of `tag` that identifies the text tower. Computing it does not read the image tower."""

    def embed_text(self, text: str) -> Float32Array:
        """Return the embedding of `text`, which the caller has normalized. Recent results are cached."""


class ModelLoader:
    """Loads encoders from `directories`, else from those in $SQLCBIR_MODEL, else from the Hugging Face Hub's cache.

    The model in a directory is identified from its weights file.
    """

    def __init__(self, directories: ModelPaths = None) -> None:
        self.directories = _list_directories(directories)

    def load(self, channel: ModelChannel, download: bool = False) -> ModelEncoder:
        """Return the encoder of `channel`. The network is used only if `download` is true and no local copy exists."""
        if not all(map(find_spec, channel.libraries)):
            raise ModelError(
                f"The {channel.name} channel needs {', '.join(channel.libraries)}. "
                f"Install them: pip install 'sqlcbir[{channel.name}]'."
            )
        environment_directories = filter(None, os.environ.get("SQLCBIR_MODEL", "").split(os.pathsep))
        matching_directories = (
            directory
            for directory in [*self.directories, *environment_directories]
            if identify_checkpoint(directory) is channel
        )
        with _load_lock:
            directory = make_absolute(next(matching_directories, None) or locate_hub_checkpoint(channel, download))
            for name in channel.auxiliary_files:
                if not os.path.isfile(directory / name):
                    raise ModelError(f"There is no {name} in {directory}. Get it from {channel.repository}.")
            return _load_encoder(channel, directory, (directory / WEIGHTS_FILE_NAME).stat().st_mtime_ns)

    def load_text_encoder(self) -> TextModelEncoder:
        """Return the encoder of the `text` channel, without downloading it."""
        return cast(TextModelEncoder, self.load(TEXT_CHANNEL))

    @contextmanager
    def load_for_ingest(
        self, channels: Sequence[ModelChannel], directories: ModelPaths
    ) -> Iterator[list[ModelChannel]]:
        """Load or download the models of `channels` and those in `directories`, and yield their channels.

        Later calls also search `directories`, unless loading or the `with` block raises ModelError.
        """
        new_directories, previous_directories = _list_directories(directories), self.directories
        self.directories = list(dict.fromkeys([*new_directories, *previous_directories]))
        try:
            requested_channels = list(dict.fromkeys([*channels, *map(identify_checkpoint, new_directories)]))
            for channel in requested_channels:
                _ = self.load(channel, download=True).tag  # Computing the tag reads the weights.
            yield requested_channels
        except ModelError:
            self.directories = previous_directories
            raise


def make_model_loader(models: ModelPaths | ModelLoader) -> ModelLoader:
    """Return `models` if it is a `ModelLoader`, or else a loader for the directories that it names."""
    return models if isinstance(models, ModelLoader) else ModelLoader(models)


def _list_directories(directories: ModelPaths) -> list[ModelPath]:
    return [
        directory
        for directory in ([directories] if isinstance(directories, str | os.PathLike) else directories or ())
        if directory
    ]


@lru_cache(maxsize=3)
def _load_encoder(channel: ModelChannel, directory: Path, mtime_ns: int) -> ModelEncoder:
    """Construct the encoder of `channel`. `mtime_ns` is in the cache key, so that a replaced file is read again."""
    try:
        encoder: ModelEncoder = resolve_name(channel.encoder)(directory)
    except ImportError as error:
        raise ModelError(f"The {channel.name} model cannot be used: {error}. Install its extra again.") from error
    return encoder
