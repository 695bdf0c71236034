"""The `wrong_label` and `outlier` checks.

Each gives an image a likelihood ratio, and fits the fraction of faulty images to those ratios. A score is the posterior
probability of a fault, so a clean set has few findings and a noisy one has many, under one threshold.
"""

from collections import Counter
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sqlcbir.arrays import Float64Array, IndexArray
from sqlcbir.audit.checks import CheckSkippedError
from sqlcbir.audit.classifier import ClassPredictions, predict_classes
from sqlcbir.audit.dataset import AuditDataset
from sqlcbir.audit.distances import ImageDistances
from sqlcbir.audit.results import AuditFinding
from sqlcbir.ingest.report import ProgressCallback

MIN_PROBABILITY = 0.15
MIN_IMAGE_COUNT = 10
_MIN_CLASS_SIZE = 5
# The candidates for the fraction of faulty images.
_WRONG_LABEL_FRACTIONS, _OUTLIER_FRACTIONS = np.geomspace(0.005, 0.4, 20), np.geomspace(0.008, 0.025, 5)
# Labels whose typical own output is less above chance than this are unrelated to the images, as shards are.
_MIN_TYPICAL_OUTPUT = 0.08
_MAD_TO_SIGMA, _MIN_SIGMA = 1.48, 0.05
# The outlier model is a logistic regression, fitted to labeled sets in which this fraction of the images was foreign.
_FITTED_OUTLIER_FRACTION = 0.02
_MAX_Z_SCORE = 4
# Beyond this rank, only outliers that are likelier than not are listed. A large set can have very many others.
_MAX_DOUBTFUL_OUTLIERS = 100
# Without labels, an image at this z-score is as likely an outlier as not.
_UNLABELED_Z_SCORE, _UNLABELED_SLOPE = 3.3, 2.5
_MIN_DISTANCE = 0.02  # About that of a copy. It is added before taking a logarithm.


class _LabeledImages(NamedTuple):
    rows: IndexArray
    classes: IndexArray
    names: list[Any]  # The label of each class.
    predictions: ClassPredictions
    own_outputs: Float64Array  # Those of `predictions`, scaled so that chance is 0.
    other_outputs: Float64Array


class LabelChecks:
    """Compares the images of `dataset` that are in `distances` with each other. It appends to `notes`."""

    def __init__(
        self, dataset: AuditDataset, distances: ImageDistances, notes: list[str], progress: ProgressCallback
    ) -> None:
        self._dataset, self._distances, self._notes, self._progress = dataset, distances, notes, progress

    def find_wrong_labels(self, min_probability: float = MIN_PROBABILITY) -> list[AuditFinding]:
        if isinstance(labeled := self._labeled_images, str):
            raise CheckSkippedError(labeled)
        # A label is either drawn from the softmax, or replaced by any other. The likeliest softmax scale is used.
        right = labeled.predictions.own_probabilities.clip(1e-12, 1 - 1e-7)
        wrong = (1 - right) / (len(labeled.names) - 1)
        fits = [_fit_mixture(*likelihoods, _WRONG_LABEL_FRACTIONS) for likelihoods in zip(right, wrong, strict=True)]
        probabilities = max(fits, key=lambda fit: fit[0])[1]
        other_classes, findings = labeled.predictions.other_classes, []
        for index in _rank_indexes(probabilities, min_probability):
            label, suggested_label = labeled.names[labeled.classes[index]], labeled.names[other_classes[index]]
            if suggested_label != label:
                image_id = self._distances.ids.item(labeled.rows[index])
                reason = f"labelled {label}, looks like {suggested_label}"
                findings.append(
                    self._dataset.make_finding(
                        "wrong_label", image_id, probabilities[index], reason, None, label, suggested_label
                    )
                )
        return findings

    def find_outliers(self, min_probability: float = MIN_PROBABILITY) -> list[AuditFinding]:
        rows, labeled = np.arange(len(self._distances.ids)), self._labeled_images
        logits, labels = np.empty(len(rows)), {}
        unlabeled_rows = rows
        if not isinstance(labeled, str):
            unlabeled_rows = np.setdiff1d(rows, labeled.rows)
            logits[labeled.rows], labels = self._compute_labeled_logits(labeled), self._dataset.labels
        if len(unlabeled_rows):
            logits[unlabeled_rows] = self._compute_unlabeled_logits()[unlabeled_rows]
        ratios = np.exp(logits.clip(-50, 50)) * (1 - _FITTED_OUTLIER_FRACTION) / _FITTED_OUTLIER_FRACTION
        _, probabilities = _fit_mixture(np.ones(len(rows)), ratios, _OUTLIER_FRACTIONS)
        findings: list[AuditFinding] = []
        for row in _rank_indexes(probabilities, min_probability):
            if min_probability and len(findings) >= _MAX_DOUBTFUL_OUTLIERS and probabilities[row] < 0.5:
                break
            label = labels.get(image_id := self._distances.ids.item(row))
            reason = "unlike the other images" if label is None else f"labelled {label}, fits no label"
            findings.append(self._dataset.make_finding("outlier", image_id, probabilities[row], reason, label=label))
        return findings

    @cached_property
    def _labeled_images(self) -> _LabeledImages | str:
        """The images of the classes that are large enough, or the reason that the labels cannot be checked."""
        labels = [self._dataset.labels.get(image_id) for image_id in self._distances.ids.tolist()]
        counts = Counter(label for label in labels if label is not None)
        names = [name for name, count in counts.items() if count >= _MIN_CLASS_SIZE]
        if len(names) < 2:
            reason = self._dataset.unlabeled_reason or f"Fewer than two labels have {_MIN_CLASS_SIZE} images or more."
            return f"{reason} Put each label's images in their own directory, or give --label."
        class_indexes = {name: index for index, name in enumerate(names)}
        all_classes = np.array([class_indexes.get(label, -1) for label in labels])
        classes = all_classes[rows := np.flatnonzero(all_classes >= 0)]
        predictions = predict_classes(self._distances, rows, classes, self._progress)
        chances = np.bincount(classes) / len(rows)
        own_outputs, other_outputs = (
            (outputs - chances[indexes]) / (1 - chances[indexes])
            for outputs, indexes in (
                (predictions.own_outputs, classes),
                (predictions.other_outputs, predictions.other_classes),
            )
        )
        if np.median(own_outputs) < _MIN_TYPICAL_OUTPUT:
            return (
                "Images with the same label look no more alike than others. If the labels say what the images show, "
                "ingest with --subject."
            )
        if len(rows) < len(labels):
            self._notes.append(
                f"Labels not checked, because the image has none or fewer than {_MIN_CLASS_SIZE} images share it: "
                f"{len(labels) - len(rows):,}."
            )
        return _LabeledImages(rows, classes, names, predictions, own_outputs, other_outputs)

    def _compute_labeled_logits(self, labeled: _LabeledImages) -> Float64Array:
        """Return the log odds that each image is an outlier: far from its own class, and from the likeliest other."""
        class_pairs = np.stack([labeled.classes, labeled.predictions.other_classes])
        # The distances to both classes, relative to the median within each class.
        deviations, class_sigmas = np.empty(class_pairs.size), np.empty(len(labeled.names))
        order = np.argsort(class_pairs.ravel(), kind="stable")
        for class_index, positions in enumerate(np.split(order, np.bincount(class_pairs.ravel()).cumsum()[:-1])):
            self._progress("Finding outliers", class_index, len(labeled.names))
            query_rows, is_member = labeled.rows[positions % len(labeled.rows)], positions < len(labeled.rows)
            log_distances = np.log(
                self._distances.measure_neighbor_distances(query_rows, query_rows[is_member]) + _MIN_DISTANCE
            )
            deviations[positions] = log_distances - np.median(log_distances[is_member])
            class_sigmas[class_index] = _estimate_sigma(deviations[positions[is_member]])
        # A small class's spread is uncertain, so it is averaged with that of all classes.
        sigmas = (class_sigmas + _estimate_sigma(deviations[: len(labeled.rows)])) / 2
        z_scores = deviations.reshape(class_pairs.shape) / sigmas[class_pairs]
        # With few classes, even a foreign image resembles one of them, so the outputs are weaker evidence.
        output_weight = 1 - 1 / len(labeled.names)
        own_outputs, other_outputs = labeled.own_outputs, labeled.other_outputs
        return np.asarray(
            0.72 * np.minimum(z_scores[0], _MAX_Z_SCORE)
            + 0.36 * np.minimum(z_scores.min(axis=0), _MAX_Z_SCORE)
            - 5.2 * output_weight * own_outputs.clip(0) / np.median(own_outputs)
            - 4.5 * own_outputs.clip(None, 0)
            - 5.9 * output_weight * np.maximum(own_outputs, other_outputs)
            - 6.6 * output_weight * (other_outputs - 0.35).clip(0)  # A sure member of another class is a wrong label.
            - 1.7
        )

    def _compute_unlabeled_logits(self) -> Float64Array:
        """Return the log odds that each image is an outlier, from its distance to the nearest images."""
        self._progress("Finding outliers", 0, None)
        rows = np.arange(len(self._distances.ids))
        log_distances = np.log(self._distances.measure_neighbor_distances(rows, rows) + _MIN_DISTANCE)
        # Dense clusters stretch the lower tail, so the spread is that of the upper half.
        median, upper = np.percentile(log_distances, [50, 84])
        z_scores = (log_distances - median) / max(upper - median, _MIN_SIGMA)
        return np.asarray(_UNLABELED_SLOPE * (z_scores - _UNLABELED_Z_SCORE), np.float64)


def _estimate_sigma(deviations: Float64Array) -> float:
    """Return a robust standard deviation, given `deviations` from the median."""
    return max(_MAD_TO_SIGMA * float(np.median(np.abs(deviations))), _MIN_SIGMA)


def _fit_mixture(clean: Float64Array, faulty: Float64Array, fractions: Float64Array) -> tuple[float, Float64Array]:
    """Select the likeliest of the `fractions` of faulty images, given each image's likelihood if `clean` or `faulty`.

    Return the log likelihood, and each image's posterior probability of being faulty.
    """
    log_likelihood, fraction = max(
        (float(np.log((1 - fraction) * clean + fraction * faulty).sum()), fraction) for fraction in fractions.tolist()
    )
    return log_likelihood, fraction * faulty / ((1 - fraction) * clean + fraction * faulty)


def _rank_indexes(probabilities: Float64Array, min_probability: float) -> list[int]:
    """Return the indexes of the `probabilities` that reach `min_probability`, from the highest."""
    return list(
        np.argsort(-probabilities, kind="stable")[: np.count_nonzero(probabilities >= min_probability)].tolist()
    )
