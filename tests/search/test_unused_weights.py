import pytest
from PIL import Image

import sqlcbir
from sqlcbir.errors import OptionError
from sqlcbir.search.query.request import SearchRequest

SKETCH = Image.new("RGB", (8, 8), "red")


@pytest.mark.parametrize("weights", [0, 0.8, "texture=1"])
@pytest.mark.parametrize(
    "query", [{"color": "red"}, {"sketch": SKETCH}, {"text": "a car"}, {"text": "a car", "color": "red"}]
)
def test_weights_without_effect_raise_option_error(connect, query, weights):
    with pytest.raises(OptionError, match="no effect without an example image"):
        sqlcbir.Collection(connect()).search(weights=weights, **query)


@pytest.mark.parametrize(
    "query", [{"color": "red", "id": 1}, {"color": "red", "unlike_id": 1}, {"text": "a car", "sketch": SKETCH}]
)
def test_weights_with_effect_are_accepted(query):
    assert SearchRequest({"weights": "text=3,color=1", **query}).method.name == "blend"
