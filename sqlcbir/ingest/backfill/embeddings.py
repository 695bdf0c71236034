"""Enables model channels, and writes their embeddings. `cbir_meta` has each configuration under the channel's name."""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from PIL import Image

from sqlcbir.descriptors.serialization.blob import TAG_SIZE, is_valid_blob
from sqlcbir.descriptors.serialization.sections import build_section_marker, read_sections, update_sections
from sqlcbir.errors import DatabaseError, FeaturesError, ModelError
from sqlcbir.models.checkpoints import make_absolute
from sqlcbir.models.devices import select_backend
from sqlcbir.models.loader import ModelEncoder, ModelLoader
from sqlcbir.models.preprocessing import ModelInput, Preprocessor, RemoteEmbedding
from sqlcbir.models.registry import MODEL_CHANNELS, ModelChannel
from sqlcbir.models.remote import RemoteModel
from sqlcbir.models.transformer import Backend
from sqlcbir.store.database import Database
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import read_meta, write_meta


class EnabledChannel:
    """A model channel with the tag from its stored `config_json`, whose model runs on `device`.

    The configuration only verifies the model and never selects which to load, because the database may be untrusted.
    """

    def __init__(self, channel: ModelChannel, config_json: str, models: ModelLoader, device: str) -> None:
        self.channel, self.name, self._models, self._device = channel, channel.name, models, device
        self._logged_devices: set[str] = set()
        self._drop_hint = f"run `sqlcbir vectors DB {self.name} --drop`"
        self._encoder: ModelEncoder | None = None
        self.tag = b""
        with suppress(KeyError, TypeError, ValueError):
            self.tag = bytes.fromhex(json.loads(config_json)["tag"])
        if len(self.tag) != TAG_SIZE:
            raise DatabaseError(
                f"The record of the {self.name} model is damaged. To repair it, {self._drop_hint} and ingest with "
                f"--{self.name}."
            )
        self.marker = build_section_marker(channel, self.tag)  # Occurs only in features that have this channel.

    def load_encoder(self) -> ModelEncoder:
        """Return the encoder after verifying its tag. It loads lazily, so an ingest without new images needs none."""
        if self._encoder is None:
            try:
                encoder = self._models.load(self.channel)
            except ModelError as error:
                raise ModelError(
                    f"This database keeps a {self.name} channel, so new images need its model. {error} "
                    f"To do without the channel, {self._drop_hint}."
                ) from error
            if encoder.tag != self.tag:
                raise ModelError(
                    f"This database's {self.name} channel is from a different model ({self.tag.hex()}, not "
                    f"{encoder.tag.hex()}). Name that one with --model DIRECTORY or, to redo all images with this one, "
                    f"{self._drop_hint} and ingest with --{self.name}."
                )
            self._encoder = encoder
        return self._encoder

    def select_backend(self) -> Backend:
        """Return the backend that runs the model in this process, and log its device once."""
        backend = select_backend(self.channel, self.load_encoder(), self._device)
        self._log_device(backend.description)
        return backend

    def make_remote_model(self) -> RemoteModel:
        """Return the reference with which an executor's workers run this model."""
        return RemoteModel(self.name, self.tag, list(map(make_absolute, self._models.directories)), self._device)

    def compute_sections(self, model_inputs: Sequence[ModelInput]) -> list[bytes]:
        """Return the blob section for each of `model_inputs`, running the model on those that no worker embedded."""
        images = [item for item in model_inputs if isinstance(item, Image.Image)]
        sections = iter(self.load_encoder().embed(images, self.select_backend()) if images else ())
        for item in model_inputs:
            if isinstance(item, RemoteEmbedding):
                self._log_device(item.device)
        return [item.section if isinstance(item, RemoteEmbedding) else next(sections) for item in model_inputs]

    def _log_device(self, description: str) -> None:
        if description not in self._logged_devices:
            self._logged_devices.add(description)
            logging.getLogger("sqlcbir").info("The %s model runs on %s.", self.name, description)

    def require_in_features(self, features: bytes) -> None:
        """Raise `FeaturesError` unless `features` has this channel. Without an image, it cannot be backfilled later."""
        if not read_sections(features).get(self.name, b"").startswith(self.tag):
            raise FeaturesError(
                f"This database keeps a {self.name} channel, and these features have none from its model. "
                f"Add the image itself, or sqlcbir.features(image, {self.name}=True)."
            )


def enable_channels(
    database: Database, requested_channels: Sequence[ModelChannel], models: ModelLoader, device: str
) -> list[EnabledChannel]:
    """Enable `requested_channels` in `database`, and return all enabled channels, including earlier ones."""
    for channel in requested_channels:
        encoder = models.load(channel)
        config_json = json.dumps({"model": channel.repository, "tag": encoder.tag.hex(), "settings": encoder.settings})
        with database.transaction():
            if read_meta(database, channel.name) is None:
                write_meta(database, channel.name, config_json)
            EnabledChannel(channel, read_meta(database, channel.name), models, device).load_encoder()
    configs = {channel: read_meta(database, name) for name, channel in MODEL_CHANNELS.items()}
    return [
        EnabledChannel(channel, config_json, models, device)
        for channel, config_json in configs.items()
        if config_json is not None
    ]


def get_preprocessors(channels: Iterable[EnabledChannel]) -> dict[str, Preprocessor]:
    """Return the preprocessor of each of `channels` by name. Raise `ModelError` if a model cannot be loaded."""
    return {channel.name: channel.load_encoder().preprocess for channel in channels}


def add_embeddings(
    channels: Sequence[EnabledChannel], images: Sequence[tuple[bytes, Mapping[str, ModelInput]]]
) -> list[bytes]:
    """Return the features of each (features, model inputs by channel name) in `images`, with the embeddings added."""
    blobs = [features for features, _ in images]
    for channel in channels:
        model_inputs = {
            index: inputs[channel.name] for index, (_, inputs) in enumerate(images) if channel.name in inputs
        }
        sections = channel.compute_sections(list(model_inputs.values()))
        for index, section in zip(model_inputs, sections, strict=True):
            blobs[index] = update_sections(blobs[index], {channel.name: section})
    return blobs


def write_embeddings(
    database: Database, channels: Sequence[EnabledChannel], rows: Sequence[tuple[int, bytes, Mapping[str, ModelInput]]]
) -> dict[str, list[int]]:
    """Add `channels` to the images in `rows` that lack them, and return the ids that were embedded, by channel name.

    Each row is (id, stored features, model inputs by channel name). A row that changes while a model runs is not
    overwritten. Corrupt features are skipped, because they must not get a new, valid checksum.
    """
    images = {
        image_id: (
            features,
            {item.name: inputs[item.name] for item in channels if item.name in inputs and item.marker not in features},
        )
        for image_id, features, inputs in rows
        if inputs and is_valid_blob(features)
    }
    changes = [
        {"id": image_id, "old": features, "new": new_features}
        for (image_id, (features, _)), new_features in zip(
            images.items(), add_embeddings(channels, list(images.values())), strict=True
        )
        if new_features != features
    ]
    if changes:
        with database.transaction():
            database.execute_many(load_query("channels", "replace_features"), changes)
    return {
        channel.name: [image_id for image_id, (_, inputs) in images.items() if channel.name in inputs]
        for channel in channels
    }
