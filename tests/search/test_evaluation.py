import numpy as np
import pytest

import sqlcbir
from sqlcbir.errors import OptionError
from sqlcbir.search.evaluation import compute_ranking_metrics
from tests.support.synthetic_images import make_shapes_image


@pytest.fixture
def collection(library, connect):
    return sqlcbir.Collection(connect("photos.db"))


def test_metrics_of_known_ranking():
    precision, recall, average_precision, *curve = compute_ranking_metrics(
        np.array([1, 0, 1, 0, 0, 1, 0, 1], bool), k=3
    )
    assert (precision, recall) == pytest.approx((2 / 3, 2 / 4))
    assert average_precision == pytest.approx((1 + 2 / 3 + 3 / 6 + 4 / 8) / 4)
    assert curve == pytest.approx([1] * 5 + [2 / 3] * 5 + [1 / 2] * 10)


@pytest.mark.parametrize("method", ["blend", "clusters", "centroid"])
def test_evaluate_agrees_with_search_results(collection, method):
    def compute_average_precision(query):
        is_relevant = [
            (match.id - 1) // 10 == (query - 1) // 10
            for match in collection.search(id=query, k=40, method=method)
            if match.id != query
        ]
        return np.mean([sum(is_relevant[: index + 1]) / (index + 1) for index in range(39) if is_relevant[index]])

    overall, *per_label = collection.evaluate(5, method=method)
    assert [metrics.label for metrics in per_label] == ["amber", "birch", "coral", "dune"]
    assert overall.map == pytest.approx(np.mean([compute_average_precision(query) for query in range(1, 41)]))
    assert per_label[1].map == pytest.approx(np.mean([compute_average_precision(query) for query in range(11, 21)]))
    assert overall.recall == pytest.approx(overall.precision * 5 / 9)


def test_sql_label_excludes_null_images(collection):
    overall, *per_label = collection.evaluate(label="CASE WHEN id <= 20 THEN id > 10 END", queries=12)
    assert overall.queries == 12
    assert [metrics.label for metrics in per_label] == [0, 1]


@pytest.mark.parametrize(
    ("label", "message"), [("1", "two labels"), ("id", "one of the other images"), ("nope", "no such column")]
)
def test_unusable_label_raises_option_error(collection, label, message):
    with pytest.raises(OptionError, match=message):
        collection.evaluate(label=label)


@pytest.mark.parametrize(("data_set", "min_map"), [("wang", 0.62), ("caltech", 0.18)])
def test_default_method_reaches_target_map_on_real_photos(dataset_directory, tmp_path, data_set, min_map):
    import apsw

    collection = sqlcbir.Collection(apsw.Connection(":memory:"))
    collection.ingest(dataset_directory / data_set, thumbnails=False)
    assert collection.evaluate()[0].map >= min_map


@pytest.mark.parametrize("layout", ["{split}/{label}/{number}", "{label}/{split}/{number}"])
def test_data_set_splits_have_common_labels(layout, connect):
    collection, splits = sqlcbir.Collection(connect()), ("train", "test", "val")
    collection.add(
        (
            "set/" + layout.format(split=splits[number % 3], label=label, number=number),
            make_shapes_image(number, palette=label_index),
        )
        for label_index, label in enumerate(("beach", "bus"))
        for number in range(6)
    )
    assert [(metrics.label.rpartition("/")[2], metrics.queries) for metrics in collection.evaluate()[1:]] == [
        ("beach", 6),
        ("bus", 6),
    ]
