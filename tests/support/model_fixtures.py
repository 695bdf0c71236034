"""Fixtures and helpers for the real `subject` model. The fixtures skip without the extra, and download it once."""

import shutil

import numpy as np
import pytest

import sqlcbir
from sqlcbir.descriptors.serialization import blob
from sqlcbir.descriptors.serialization.sections import read_sections, update_sections
from sqlcbir.imaging.decode import decode_image
from sqlcbir.models.checkpoints import WEIGHTS_FILE_NAME, locate_hub_checkpoint
from sqlcbir.models.loader import ModelLoader
from sqlcbir.models.preprocessing import MODEL_PREVIEW_SIDE
from sqlcbir.models.registry import MODEL_CHANNELS

SUBJECT = MODEL_CHANNELS["subject"]
MODEL_NAME = SUBJECT.repository


def load_model(directory=None, download=False):
    return ModelLoader(directory).load(SUBJECT, download)


def save_checkpoint(directory, tensors):
    from safetensors.numpy import save_file

    directory.mkdir(exist_ok=True)
    save_file(tensors, directory / WEIGHTS_FILE_NAME)
    return directory


def make_model_input(encoder, image):
    return encoder.preprocess(decode_image(image, preview_side=MODEL_PREVIEW_SIDE).preview)


def read_subject_section(features):
    return read_sections(features).get("subject")


def replace_subject_section(features, section):
    return update_sections(features, {"subject": section})


def compute_subject_section(image):
    return read_subject_section(sqlcbir.features(image, subject=True))


@pytest.fixture(scope="session")
def model():
    for module in SUBJECT.libraries:
        pytest.importorskip(module, reason="needs the subject extra")
    return load_model(download=True)


@pytest.fixture(scope="session")
def weights_file(model):
    return locate_hub_checkpoint(SUBJECT, download=True) / WEIGHTS_FILE_NAME


@pytest.fixture(scope="session")
def copied_model(weights_file, tmp_path_factory):
    """A directory with a copy of the weights."""
    directory = tmp_path_factory.mktemp("copied")
    shutil.copy(weights_file, directory)
    return directory


@pytest.fixture(scope="session")
def other_model(weights_file, tmp_path_factory):
    """A directory with one weight changed, as after fine-tuning."""
    from safetensors.numpy import load_file

    tensors = {name: tensor.copy() for name, tensor in load_file(weights_file).items()}
    tensors["layernorm.bias"][0] += 0.5
    return save_checkpoint(tmp_path_factory.mktemp("other"), tensors)


@pytest.fixture(scope="session")
def transformers():
    return pytest.importorskip("transformers", reason="needs the reference extra")


@pytest.fixture
def downloads(model, monkeypatch):
    """The list of attempted downloads, each of which fails. The Hub's cache appears empty."""
    attempts = []

    def fail_download(name, file, revision):
        attempts.append(name)
        raise ConnectionError

    monkeypatch.delenv("SQLCBIR_MODEL", raising=False)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda name, file, revision: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    return attempts


def decode_components(section):
    """Return the signed components of a `subject` section, without its tag."""
    return np.frombuffer(section, np.uint8, offset=blob.TAG_SIZE).astype(int) - 128


def compute_max_difference(first, second):
    return np.abs(decode_components(first) - decode_components(second)).max()
