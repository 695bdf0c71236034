import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import sqlcbir
from sqlcbir.descriptors.channels.registry import MEAN_UNRELATED_DISTANCE
from sqlcbir.descriptors.serialization import blob
from sqlcbir.errors import ModelError
from tests.support.model_fixtures import (
    MODEL_NAME,
    SUBJECT,
    compute_max_difference,
    compute_subject_section,
    decode_components,
    load_model,
    make_model_input,
    read_subject_section,
    save_checkpoint,
)
from tests.support.synthetic_images import encode_to_bytes, make_shapes_image


def test_core_does_not_import_pytorch(library):
    script = (
        "import sys, apsw, sqlcbir\n"
        "photos = sqlcbir.Collection(apsw.Connection('photos.db'))\n"
        "photos.ingest('photos'), photos.search(id=1)\n"
        "assert not {'torch', 'transformers', 'huggingface_hub'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_subject_ingest_and_search_do_not_import_pytorch(model, tmp_path):
    make_shapes_image(1).save(tmp_path / "1.png")
    script = (
        "import sys, apsw, sqlcbir, sqlcbir.models.devices as devices\n"
        "devices._detect_gpu = lambda: None\n"
        "photos = sqlcbir.Collection(apsw.Connection('photos.db'))\n"
        "photos.add([('1', '1.png')], subject=True), photos.search('1.png', weights='subject=1')\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True).stderr == b""


def test_missing_extra_error_includes_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ModelError, match=r"pip install 'sqlcbir\[subject\]'"):
        sqlcbir.features(make_shapes_image(1), subject=True)


def test_embedding_matches_recorded_bytes(model):
    """Stored embeddings stay comparable only while this holds. A change to the bytes must also change the tag."""
    section = compute_subject_section(make_shapes_image(1))
    assert len(section) == blob.SLOT_SLICE.stop - blob.SLOT_SLICE.start
    assert section[:8].hex() == "ec1bf1f81849ccb4"
    assert decode_components(section)[:12] == pytest.approx([-9, 15, -17, -28, 8, 4, -10, -6, -3, 32, 8, 43], abs=2)
    assert np.linalg.norm(decode_components(section)) == pytest.approx(400, rel=0.01)


def test_embedding_matches_transformers_on_same_patches(model, transformers):
    import torch
    from torch.nn.functional import interpolate, normalize

    network = transformers.AutoModel.from_pretrained(MODEL_NAME).requires_grad_(False)
    model_inputs = [make_model_input(model, make_shapes_image(seed)) for seed in range(3)]
    pixels = (torch.tensor(np.stack(model_inputs)) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    positions = network.embeddings.position_embeddings
    grid = interpolate(positions[:, 1:].mT.unflatten(2, (37, 37)), (11, 11), mode="bicubic", antialias=True)
    patches = network.embeddings.patch_embeddings(pixels.permute(0, 3, 1, 2)) + grid.flatten(2).mT
    is_retained = torch.tensor([(x - 5) ** 2 + (y - 5) ** 2 <= 36 for y in range(11) for x in range(11)])
    class_tokens = (network.embeddings.cls_token + positions[:, :1]).expand(3, -1, -1)
    tokens = network.layernorm(network.encoder(torch.cat([class_tokens, patches[:, is_retained]], 1)).last_hidden_state)
    expected = 400 * normalize(normalize(tokens[:, 0]) + 0.25 * normalize(tokens[:, 1:].mean(1))).numpy()
    assert np.array(list(map(decode_components, model.embed(model_inputs)))) == pytest.approx(expected, abs=0.55)


def test_embedding_aligns_with_reference_class_token(model, transformers):
    import torch
    from transformers import AutoImageProcessor, AutoModel

    images = [make_shapes_image(seed, (256, 256)) for seed in range(3)]
    inputs = AutoImageProcessor.from_pretrained(MODEL_NAME)(images, return_tensors="pt")
    with torch.inference_mode():
        reference_vectors = torch.nn.functional.normalize(
            AutoModel.from_pretrained(MODEL_NAME)(**inputs).pooler_output
        ).numpy()
    cosines = (
        np.array([decode_components(compute_subject_section(image)) / 400 for image in images]) @ reference_vectors.T
    )
    assert cosines.argmax(axis=1).tolist() == [0, 1, 2]
    assert cosines.diagonal().min() > 0.8


def test_embedding_is_independent_of_batch(model):
    model_inputs = [make_model_input(model, make_shapes_image(seed)) for seed in range(17)]
    batch_sections = model.embed(model_inputs)
    assert len(set(batch_sections)) == 17
    assert all(
        compute_max_difference(batch_sections[index], model.embed([model_inputs[index]])[0]) <= 1
        for index in (0, 9, 16)
    )


def test_crop_option_matches_cropped_image(model):
    image = make_shapes_image(2, (400, 300))
    cropped = read_subject_section(sqlcbir.features(encode_to_bytes(image), crop="40,20,200,180", subject=True))
    assert compute_max_difference(cropped, compute_subject_section(image.crop((40, 20, 240, 200)))) <= 1


@pytest.mark.parametrize("size", [(1, 1), (3000, 1), (2, 900)])
def test_extreme_image_sizes_have_nonzero_embedding(model, size):
    assert decode_components(compute_subject_section(Image.new("L", size, 90))).any()


def test_tag_depends_on_weights_not_on_path(model, copied_model, other_model):
    assert load_model(copied_model).tag == model.tag != load_model(other_model).tag


def test_checkpoints_saved_by_transformers_give_same_embedding(model, transformers, tmp_path):
    from safetensors.torch import save_model

    classifier = transformers.AutoModelForImageClassification.from_pretrained(MODEL_NAME)
    classifier.save_pretrained(tmp_path / "classifier")  # Its tensors have the prefix "dinov2.".
    (tmp_path / "state_dict").mkdir()
    save_model(classifier.dinov2, tmp_path / "state_dict/model.safetensors")  # Its tensors have the modules' names.
    model_inputs = [make_model_input(model, make_shapes_image(1))]
    for name in "classifier", "state_dict":
        assert load_model(tmp_path / name).embed(model_inputs) == model.embed(model_inputs)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_checkpoint_equals_its_float32_conversion(model, weights_file, tmp_path, dtype):
    from safetensors.numpy import load_file

    rounded = {name: tensor.astype(dtype) for name, tensor in load_file(weights_file).items()}
    widened = {name: tensor.astype(np.float32) for name, tensor in rounded.items()}
    model_inputs = [make_model_input(model, make_shapes_image(1))]
    [section] = load_model(save_checkpoint(tmp_path / "rounded", rounded)).embed(model_inputs)
    assert [section] == load_model(save_checkpoint(tmp_path / "widened", widened)).embed(model_inputs)
    assert compute_max_difference(section, model.embed(model_inputs)[0]) <= 4


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (None, "it has no tensor layernorm.bias"),
        (np.zeros(3, np.float32), r"layernorm.bias has the shape \(3,\), not \(384,\)"),
        (np.full(384, np.nan, np.float32), "its outputs are not finite"),
    ],
)
def test_invalid_tensor_error_gives_reason_and_never_advises_deletion(model, weights_file, tmp_path, tensor, message):
    from safetensors.numpy import load_file

    tensors = load_file(weights_file) | {"layernorm.bias": tensor}
    directory = save_checkpoint(tmp_path, {name: value for name, value in tensors.items() if value is not None})
    with pytest.raises(ModelError, match=message) as error:
        load_model(directory).embed([make_model_input(model, make_shapes_image(1))])
    assert "delete" not in str(error.value).lower()


def test_directory_argument_overrides_environment_variable(copied_model, other_model, monkeypatch):
    copied_encoder, modified_encoder = load_model(copied_model), load_model(other_model)
    monkeypatch.setenv("SQLCBIR_MODEL", str(other_model))
    assert (load_model(copied_model), load_model()) == (copied_encoder, modified_encoder)


def test_load_prints_nothing_and_ignores_checkpoint_code(model, weights_file, tmp_path, capfd):
    (tmp_path / "model.safetensors").write_bytes(weights_file.read_bytes())
    (tmp_path / "remote_code.py").write_text("raise SystemExit")
    (tmp_path / "config.json").write_text(
        json.dumps({"auto_map": {"AutoModel": "remote_code.Model"}, "hidden_act": "relu"})
    )
    model_inputs = [make_model_input(model, make_shapes_image(1))]
    assert load_model(tmp_path).embed(model_inputs) == model.embed(model_inputs)
    assert capfd.readouterr() == ("", "")


def test_load_rejects_pickle_corrupt_and_mismatched_checkpoints(weights_file, tmp_path):
    from safetensors.numpy import save

    (tmp_path / "pytorch_model.bin").write_bytes(b"a pickle")
    with pytest.raises(ModelError, match=r"no model\.safetensors"):
        load_model(tmp_path)
    invalid_contents = [b"", weights_file.read_bytes()[:100_000]]
    invalid_contents += [save({name: np.zeros(3)}) for name in ("unknown.tensor", SUBJECT.signature_tensor)]
    for content in invalid_contents:
        (tmp_path / "model.safetensors").write_bytes(content)
        with pytest.raises(ModelError, match="damaged, or is not"):
            load_model(tmp_path)


def test_cached_model_loads_without_network(model, weights_file, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    assert load_model(download=True).tag == model.tag


def test_query_does_not_download_model(downloads):
    with pytest.raises(ModelError, match=r"not on this computer.*--subject"):
        sqlcbir.features(make_shapes_image(1), subject=True)
    assert not downloads


def test_real_photo_distances_separate_classes_and_match_scale(model, dataset_directory):
    class_directories = sorted((dataset_directory / "wang").iterdir())
    paths = [path for directory in class_directories for path in sorted(directory.iterdir())[:2]]
    vectors = np.array(
        [decode_components(section) for section in model.embed([make_model_input(model, path) for path in paths])]
    )
    distances = np.abs(vectors[::2, None] - vectors[None, 1::2]).sum(axis=2) / SUBJECT.scale
    assert (distances.argmin(axis=1) == np.arange(10)).sum() >= 8
    assert distances[~np.eye(10, dtype=bool)].mean() == pytest.approx(MEAN_UNRELATED_DISTANCE, abs=0.02)


def test_download_is_pinned_to_commit(downloads, monkeypatch, weights_file):
    revisions = []
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *_, revision: revisions.append(revision) or weights_file
    )
    load_model(download=True)
    assert revisions == [weights_file.parent.name] == ["ed25f3a31f01632728cabb09d1542f84ab7b0056"]
