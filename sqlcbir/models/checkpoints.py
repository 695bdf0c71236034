"""Locates a model's checkpoint: in a user's directory, in the Hugging Face Hub's cache, or by downloading it."""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

from sqlcbir.errors import ModelError
from sqlcbir.models.registry import MODEL_CHANNELS, ModelChannel

type ModelPath = str | os.PathLike[str]

WEIGHTS_FILE_NAME = "model.safetensors"
_MAX_HEADER_BYTES = 1 << 24
_MODEL_DIRECTORY_HINT = "name a directory that holds it with --model DIRECTORY or SQLCBIR_MODEL"


def make_absolute(directory: ModelPath) -> Path:
    """Return `directory` as an absolute path, with `~` expanded and symbolic links unresolved."""
    return Path(os.path.abspath(os.path.expanduser(directory)))


def identify_checkpoint(directory: ModelPath) -> ModelChannel:
    """Return the channel of the checkpoint in `directory`, without importing any model library."""
    weights_path = make_absolute(directory) / WEIGHTS_FILE_NAME
    repositories = " or ".join(channel.repository for channel in MODEL_CHANNELS.values())
    if not os.path.isfile(weights_path):
        raise ModelError(
            f"There is no {WEIGHTS_FILE_NAME} in {os.fspath(directory)}. "
            f"Name a directory that holds that file from {repositories}; "
            "other formats can run code, and are not read."
        )
    with suppress(AttributeError, OSError, TypeError, ValueError, RecursionError), weights_path.open("rb") as file:
        # A safetensors file starts with the 8-byte length of its JSON header, which lists the tensors.
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)))
        for channel in MODEL_CHANNELS.values():
            if find_tensor_prefix(header, channel) is not None:
                return channel
    raise make_checkpoint_error(weights_path, repositories, "its header does not list the tensors of one such model")


def find_tensor_prefix(tensor_names: Iterable[str], channel: ModelChannel) -> str | None:
    """Return the prefix of the tensors of `channel` in `tensor_names`, or None if there is no single such model.

    A fine-tuned checkpoint nests the model under a prefix such as "dinov2.". A model without a prefix has precedence.
    """
    signature = channel.signature_tensor
    prefixes = [name.removesuffix(signature) for name in tensor_names if f".{name}".endswith(f".{signature}")]
    return min(prefixes) if len(prefixes) == 1 or "" in prefixes else None


def make_checkpoint_error(file: Path, repository: str, reason: str) -> ModelError:
    """Return the error for a `file` that is corrupt or does not have the architecture of `repository`.

    It never advises deletion, because `file` may be the only copy of a user's fine-tuned model.
    """
    return ModelError(
        f"{file} is damaged, or is not a checkpoint of {repository}: {reason}. "
        "Name a directory with an intact checkpoint "
        "of that architecture, or repair a download with `hf download --force-download`."
    )


def locate_hub_checkpoint(channel: ModelChannel, download: bool) -> Path:
    """Return the directory of the checkpoint for `channel` in the Hub's cache.

    The network is used only if `download` is true and a file is missing. Without `download`, that raises ModelError.
    """
    import huggingface_hub as hub

    repository, file_names, revision = (
        channel.repository,
        (WEIGHTS_FILE_NAME, *channel.auxiliary_files),
        channel.revision,
    )
    paths = [hub.try_to_load_from_cache(repository, file_name, revision=revision) for file_name in file_names]
    if all(isinstance(path, str) for path in paths):
        return Path(paths[0]).parent
    if not download:
        raise ModelError(
            f"The {channel.name} model, {repository}, is not on this computer. "
            f"Download it ({channel.megabytes:,} MB) with "
            f"`sqlcbir ingest DB DIRECTORY --{channel.name}` or `hf download {repository} {' '.join(file_names)} "
            f"--revision {revision}`, or {_MODEL_DIRECTORY_HINT}."
        )
    logging.getLogger("sqlcbir").info("Downloading %s (%s MB).", repository, f"{channel.megabytes:,}")
    try:
        with _suppress_logging("huggingface_hub"), _suppress_progress_bars(hub.utils):
            paths = [hub.hf_hub_download(repository, file_name, revision=revision) for file_name in file_names]
    except Exception as error:  # The exception types depend on the Hub client's version and HTTP library.
        raise ModelError(
            f"Could not download {repository} ({type(error).__name__}). Check the network and the free space, "
            f"or get its {' and '.join(file_names)} elsewhere and {_MODEL_DIRECTORY_HINT}."
        ) from error
    return Path(paths[0]).parent


@contextmanager
def _suppress_logging(library: str) -> Iterator[None]:
    """Suppress the messages below ERROR of the logger named `library`, and restore its level on exit."""
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def _suppress_progress_bars(hub_utils: ModuleType) -> Iterator[None]:
    had_progress_bars = not hub_utils.are_progress_bars_disabled()
    hub_utils.disable_progress_bars()
    try:
        yield
    finally:
        if had_progress_bars:
            hub_utils.enable_progress_bars()
