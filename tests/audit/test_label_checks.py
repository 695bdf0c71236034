"""Tests of the labels from directories, and of the classifier behind the checks of labels."""

import numpy as np
import pytest

import sqlcbir
from sqlcbir.audit import classifier
from sqlcbir.audit.distances import ImageDistances
from sqlcbir.search.labels import derive_directory_labels
from tests.support.synthetic_images import make_shapes_image


@pytest.mark.parametrize(
    "expected",
    [
        {"a/train/cat": ("a/cat", "train"), "a/val/cat": ("a/cat", "val"), "a/Test/dog": ("a/dog", "Test")},
        {"cat/train": ("cat", "train"), "cat/test": ("cat", "test"), "dog/train": ("dog", "train")},
        {"train2017": (".", "train2017"), "val2017": (".", "val2017")},
        {"a/train/cat": ("a/cat", "train"), "a/test": ("a", "test")},
        {"seg_train/seg_train/sea": ("sea", "seg_train"), "seg_test/seg_test/sea": ("sea", "seg_test")},
        {"train/train": ("train", "train"), "train/bus": ("bus", "train"), "test/train": ("train", "test")},
        {"bus": ("bus", None), "train": ("train", None), "steam_train": ("steam_train", None)},
    ],
)
def test_labels_and_splits_from_directories(expected):
    labels, splits = derive_directory_labels({index: f"{name}/1.jpg" for index, name in enumerate(expected)})
    assert [(labels[index], splits.get(index)) for index in range(len(expected))] == list(expected.values())


def test_closed_form_equals_refitting_without_each_image():
    random = np.random.default_rng(0)
    points, classes = random.normal(size=(30, 8)), np.arange(30) % 3
    matrix = np.abs(points[:, None] - points).sum(axis=2).astype(np.float32)
    outputs = classifier._regress_leave_one_out(matrix, classes)  # This divides `matrix` by its median.
    kernel, targets = np.exp(-matrix), np.eye(3)[classes] - 1 / 3
    for index in range(30):
        others = np.arange(30) != index
        weights = np.linalg.solve(kernel[others][:, others] + classifier._RIDGE * np.eye(29), targets[others])
        np.testing.assert_allclose(outputs[index], kernel[index, others] @ weights + 1 / 3, atol=1e-4)


def test_large_set_is_checked_in_bounded_blocks(connect, monkeypatch):
    count, random = 2400, np.random.default_rng(0)
    true_classes = np.arange(count) % 60
    vectors = random.normal(size=(60, 32))[true_classes] + 0.5 * random.normal(size=(count, 32))
    labels = true_classes.copy()
    labels[:20] += 1
    vectors[20:30] = random.normal(size=(10, 32))
    collection, features = sqlcbir.Collection(connect()), sqlcbir.features(make_shapes_image(0))
    ids = collection.add({f"class{label}/{index}": features for index, label in enumerate(labels)})
    collection.set_vectors("custom", ids, vectors)
    matrix_sizes, compute_matrix = [], ImageDistances.compute_matrix

    def record_matrix_size(self, query_rows, rows):
        matrix_sizes.append(len(query_rows) * len(rows))
        return compute_matrix(self, query_rows, rows)

    monkeypatch.setattr(ImageDistances, "compute_matrix", record_matrix_size)
    wrong_labels = collection.audit("wrong_label", weights="custom=1")
    assert max(matrix_sizes) <= 500**2
    assert sum(matrix_sizes) < 2350 * count
    suggestions = {finding.id: finding.suggested_label for finding in wrong_labels[:20]}
    assert sum(suggestions.get(ids[index]) == f"class{index}" for index in range(20)) >= 19
    assert {finding.id for finding in wrong_labels} <= set(ids[:30])
    assert {finding.id for finding in collection.audit("outlier", weights="custom=1")[:10]} == set(ids[20:30])
