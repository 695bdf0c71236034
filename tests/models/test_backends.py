"""The backends and the choice of a device. PyTorch's CPU device stands in for a GPU."""

import logging
import sys

import apsw
import numpy as np
import pytest
from scipy.special import erf, softmax

import sqlcbir
from sqlcbir.errors import ModelError, OptionError
from sqlcbir.models import devices
from sqlcbir.models.numpy_backend import NUMPY_BACKEND
from sqlcbir.models.transformer import (
    ImageNetwork,
    apply_encoder_layer,
    get_encoder_shapes,
    split_into_patches,
)
from tests.support.model_fixtures import SUBJECT, compute_max_difference, make_model_input
from tests.support.synthetic_images import make_shapes_image

WIDTH = 192  # Equals the size of a patch of 8 × 8 pixels.
PIXELS = np.random.default_rng(0).integers(0, 256, (21, 16, 16, 3), np.uint8)


@pytest.fixture
def torch_backend():
    pytest.importorskip("torch", reason="needs the gpu extra")
    from sqlcbir.models.torch_backend import TorchBackend

    return TorchBackend("cpu")


@pytest.fixture
def emulated_gpu(torch_backend, monkeypatch):
    """The backend that any GPU name selects. "auto" detects a GPU."""
    torch_backend.dtype = sys.modules["torch"].float32  # float16 is slow on a CPU.
    monkeypatch.setattr(devices, "_detect_gpu", lambda: "cuda")
    monkeypatch.setattr("sqlcbir.models.torch_backend.TorchBackend", lambda device: torch_backend)
    devices._select_backend.cache_clear()
    yield torch_backend
    devices._select_backend.cache_clear()


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("sqlcbir"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("sqlcbir"), "propagate", False)
    caplog.set_level(logging.INFO, "sqlcbir")
    return caplog


def make_random_network(scale=0.1):
    random = np.random.default_rng(1)
    shapes = {name: shape for name, shape in get_encoder_shapes(WIDTH).items() if name.startswith("encoder.layers.0.")}
    return ImageNetwork(
        {name: scale * random.standard_normal(shape, np.float32) for name, shape in shapes.items()},
        lambda backend, weights, pixels: apply_encoder_layer(
            backend, split_into_patches(pixels, 8), weights, "encoder.layers.0", "erf"
        ),
    )


@pytest.mark.parametrize("gelu", ["erf", "tanh"])
def test_gelu_matches_definition(gelu):
    x = np.r_[np.linspace(-30, 30, 6001), -1e4, 1e4, -1e20, 1e20]
    gate = erf(x / 2**0.5) if gelu == "erf" else np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))
    weights = {"identity.weight": np.ones((1, 1), np.float32), "identity.bias": np.zeros(1, np.float32)}
    actual = NUMPY_BACKEND.apply_linear_gelu(x.astype(np.float32)[:, None], weights, "identity", gelu)
    assert actual.ravel() == pytest.approx(x * (1 + gate) / 2, abs=6e-5, rel=1e-6)


@pytest.mark.parametrize("scale", [1, 30])
def test_attention_matches_definition(scale):
    queries, keys, values = np.random.default_rng(2).standard_normal((3, 2, 3, 7, 64), np.float32)
    expected = softmax(scale * queries.astype(float) @ keys.mT / 8, axis=-1) @ values
    assert NUMPY_BACKEND.apply_attention(scale * queries, keys, values) == pytest.approx(expected, abs=1e-4)


def test_int8_backend_calibrates_in_float32_and_tolerates_outlier_features():
    pytest.importorskip("ncnn", reason="needs the text extra on x86-64")
    from sqlcbir.models.int8_backend import Int8Backend

    random, backend = np.random.default_rng(3), Int8Backend()
    weights = {"encoder.fc1.weight": random.standard_normal((40, 96), np.float32)}
    calibration_rows, rows = random.standard_normal((2, 33, 96), np.float32)
    for array in calibration_rows, rows:
        array[:, 5] *= 300
    weights["encoder.fc1.weight"][:, 5] /= 300
    assert backend.multiply_rows(calibration_rows, weights, "encoder.fc1") == pytest.approx(
        calibration_rows @ weights["encoder.fc1.weight"].T
    )
    expected = rows @ weights["encoder.fc1.weight"].T
    error = backend.multiply_rows(rows, weights, "encoder.fc1") - expected
    assert 0 < np.linalg.norm(error) / np.linalg.norm(expected) < 0.02


def test_torch_backend_matches_numpy_backend(torch_backend):
    network = make_random_network()
    assert torch_backend.run_network(network, PIXELS) == pytest.approx(
        NUMPY_BACKEND.run_network(network, PIXELS), abs=0.01
    )


def test_float16_overflow_switches_to_float32(torch_backend):
    network = make_random_network()
    network.weights["encoder.layers.0.mlp.fc2.weight"][0] *= 1e6
    expected = NUMPY_BACKEND.run_network(network, PIXELS)
    assert np.abs(expected).max() > np.finfo(np.float16).max
    assert torch_backend.run_network(network, PIXELS)[..., 1:] == pytest.approx(expected[..., 1:], abs=3e-4)


@pytest.mark.parametrize("message", ["CUDA out of memory.", "MPS backend out of memory", "CUBLAS_STATUS_ALLOC_FAILED"])
def test_out_of_memory_halves_batch_until_one_image_fails(torch_backend, message):
    network, batch_sizes, max_batch_size = make_random_network(), [], 6

    def forward(backend, weights, pixels):
        batch_sizes.append(len(pixels))
        if len(pixels) > max_batch_size:
            raise RuntimeError(message)
        return network.forward(backend, weights, pixels)

    actual = torch_backend.run_network(network._replace(forward=forward), PIXELS)
    assert actual == pytest.approx(NUMPY_BACKEND.run_network(network, PIXELS), abs=0.01)
    assert batch_sizes == [21, 10, 5, 5, 5, 5, 1]
    max_batch_size = 0
    with pytest.raises(ModelError, match=f"{message}.*--device cpu"):
        torch_backend.run_network(network._replace(forward=forward), PIXELS)


def test_auto_uses_gpu_that_passes_trial_and_logs_it(model, emulated_gpu, log):
    assert devices.select_backend(SUBJECT, model, "auto") is emulated_gpu
    model_inputs = [make_model_input(model, make_shapes_image(1))]
    assert compute_max_difference(model.embed(model_inputs, emulated_gpu)[0], model.embed(model_inputs)[0]) <= 2
    sqlcbir.Collection(apsw.Connection(":memory:")).add([("a", make_shapes_image(1))], subject=True)
    assert log.messages == ["The subject model runs on cpu."]


@pytest.mark.parametrize("message", ["no kernel image", "wrong embeddings"])
def test_failed_trial_makes_auto_use_cpu_and_explicit_device_raise(model, emulated_gpu, monkeypatch, log, message):
    def apply_faulty_attention(queries, keys, values):
        if message == "no kernel image":
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return values

    monkeypatch.setattr(emulated_gpu, "apply_attention", apply_faulty_attention)
    assert devices.select_backend(SUBJECT, model, "auto") is NUMPY_BACKEND
    assert message in log.text
    with pytest.raises(ModelError, match=message):
        devices.select_backend(SUBJECT, model, "cuda")


def test_absent_gpu_raises_before_database_is_created(model, torch_backend, run_cli, tmp_path):
    result = run_cli("ingest", tmp_path / "new.db", tmp_path, "--subject", "--device", "cuda:99")
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert "The device cuda:99 failed" in result.stderr


def test_gpu_without_pytorch_error_includes_install_command(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "sqlcbir.models.torch_backend", None)
    with pytest.raises(ModelError, match=r"pip install 'sqlcbir\[gpu\]'"):
        devices.select_backend(SUBJECT, model, "cuda:98")


@pytest.mark.parametrize("device", ["gpu", "", "cuda:", "cuda:-1", "cuda:256", None, 0])
def test_invalid_device_raises_option_error(device):
    with pytest.raises(OptionError, match="Expected auto, cpu, cuda"):
        sqlcbir.Collection(apsw.Connection(":memory:")).add([], device=device)
