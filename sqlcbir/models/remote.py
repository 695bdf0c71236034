"""Runs a model on an executor's worker, which loads its own copy of the checkpoint, once per process."""

import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from sqlcbir.errors import ModelError
from sqlcbir.models.devices import select_backend
from sqlcbir.models.loader import ModelLoader
from sqlcbir.models.preprocessing import RemoteEmbedding
from sqlcbir.models.registry import MODEL_CHANNELS


class RemoteModel(NamedTuple):
    """A picklable reference to the model of the channel `name` whose weights have `tag`."""

    name: str
    tag: bytes
    directories: Sequence[Path]  # The client's model directories. A worker uses those that it has too.
    device: str

    def embed(self, model_inputs: Sequence[Image.Image]) -> list[RemoteEmbedding]:
        """Embed `model_inputs` in this process. Raise ModelError, without downloading, if it lacks the same weights."""
        channel, host = MODEL_CHANNELS[self.name], socket.gethostname()
        try:
            encoder = ModelLoader(path for path in self.directories if os.path.isdir(path)).load(channel)
            if encoder.tag != self.tag:
                raise ModelError(
                    f"Its weights differ from the database's ({encoder.tag.hex()}, not {self.tag.hex()}). Copy the "
                    "client's model to it, at the path given to --model or in a directory named by its SQLCBIR_MODEL."
                )
            backend = select_backend(channel, encoder, self.device)
            sections = encoder.embed(model_inputs, backend)
        except ModelError as error:
            raise ModelError(f"A worker on {host} cannot run the {self.name} model. {error}") from error
        return [RemoteEmbedding(section, f"{backend.description} of {host}") for section in sections]
