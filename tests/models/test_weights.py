import numpy as np
import pytest

from sqlcbir.errors import ModelError
from sqlcbir.models.checkpoints import identify_checkpoint
from sqlcbir.models.registry import TEXT_CHANNEL
from tests.support.model_fixtures import save_checkpoint

weights = pytest.importorskip("sqlcbir.models.weights", reason="needs the subject extra")
MATRIX = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
@pytest.mark.parametrize("prefix", ["", "siglip.", "module.base_model."])
def test_tensors_and_rows_are_read_as_float32_without_prefix(tmp_path, prefix, dtype):
    tensors = {prefix + name: MATRIX.astype(dtype) for name in (TEXT_CHANNEL.signature_tensor, "text_model.table")}
    assert identify_checkpoint(save_checkpoint(tmp_path, tensors | {"classifier.weight": MATRIX})) is TEXT_CHANNEL
    file = weights.WeightsFile(tmp_path, TEXT_CHANNEL)
    np.testing.assert_array_equal(file.read_tensors("text_model.")["text_model.table"], MATRIX, strict=True)
    np.testing.assert_array_equal(file.read_rows("text_model.table", [3, 0, 3]), MATRIX[[3, 0, 3]], strict=True)


def test_checkpoint_with_two_prefixed_models_is_rejected(tmp_path):
    save_checkpoint(tmp_path, {f"{name}.{TEXT_CHANNEL.signature_tensor}": MATRIX for name in ("student", "teacher")})
    with pytest.raises(ModelError, match="one such model"):
        identify_checkpoint(tmp_path)
