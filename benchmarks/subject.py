"""Compares the `subject` channel with the reference: DINOv2-small at 224 px, ranked by cosine similarity.

    python -m benchmarks.subject DATA [--timing-only]

The reference uses its own preprocessing. Both run on one thread, and the timings exclude loading the model.
"""

import argparse
from pathlib import Path

import apsw
import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

import sqlcbir
from benchmarks.support.timing import (
    COMPARISON_COLUMNS,
    get_cpu_time,
    print_comparison,
    print_heading,
    print_row,
    time_interleaved,
)
from sqlcbir.models.loader import ModelLoader
from sqlcbir.models.registry import MODEL_CHANNELS
from sqlcbir.search.evaluation import compute_ranking_metrics

MODEL_NAME = MODEL_CHANNELS["subject"].repository
K = 14
BATCH_SIZE = 8
TIMED_IMAGE_COUNT = 32
WEIGHTS = ("subject=1", "subject=3,color=1", "subject=1,color=1", "color=1")


class ReferenceModel:
    """DINOv2-small as transformers runs it."""

    def __init__(self):
        self.processor = AutoImageProcessor.from_pretrained(MODEL_NAME)
        self.network = AutoModel.from_pretrained(MODEL_NAME, use_safetensors=True)

    @torch.inference_mode()
    def embed(self, paths):
        vectors = []
        for start in range(0, len(paths), BATCH_SIZE):
            images = [Image.open(path).convert("RGB") for path in paths[start : start + BATCH_SIZE]]
            vectors.append(self.network(**self.processor(images, return_tensors="pt")).pooler_output)
        return torch.nn.functional.normalize(torch.cat(vectors)).numpy()

    def evaluate_ranking(self, paths):
        """Return (mAP, P@14) for `paths`, with each image excluded from its own results."""
        vectors = self.embed(paths)
        labels = np.array([path.parent.name for path in paths])
        rankings = np.argsort(-vectors @ vectors.T, kind="stable")
        metrics = [
            compute_ranking_metrics(labels[order[order != index]] == labels[index], K)
            for index, order in enumerate(rankings)
        ]
        precision, _, average_precision, *_ = np.mean(metrics, axis=0)
        return average_precision, precision


def report_time(data_directory, reference):
    paths = sorted(data_directory.glob("wang/*/*"))
    paths = paths[:: len(paths) // TIMED_IMAGE_COUNT][:TIMED_IMAGE_COUNT]
    implementations = {
        "sqlcbir": lambda: sqlcbir.Collection(apsw.Connection(":memory:")).add(
            [(str(path), path) for path in paths], subject=True
        ),
        "reference": lambda: reference.embed(paths),
    }
    implementations["sqlcbir"]()  # Loads the kernels.
    times = time_interleaved(implementations, 3, get_cpu_time)
    print_heading("CPU time of a Wang image", *COMPARISON_COLUMNS)
    sqlcbir_seconds, reference_seconds = times["sqlcbir"] / len(paths), times["reference"] / len(paths)
    print_comparison(
        "decode, every channel and store", sqlcbir_seconds, "the plain model", reference_seconds, max_time_ratio=0.5
    )


def report_quality(data_directory, reference):
    print_heading("Quality", "photos", "method", "mAP", f"P@{K}")
    for name in ("wang", "caltech", "cars"):
        collection = sqlcbir.Collection(apsw.Connection(":memory:"))
        collection.ingest(data_directory / name, subject=True)
        for weights in WEIGHTS:
            quality = collection.evaluate(K, weights=weights)[0]
            print_row(name, f"`{weights}`", f"{quality.map:.3f}", f"{quality.precision:.3f}")
        print_row(
            name,
            "the plain model",
            *(f"{metric:.3f}" for metric in reference.evaluate_ranking(sorted(data_directory.glob(f"{name}/*/*")))),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the directory that contains wang/, caltech/ and cars/")
    parser.add_argument("--timing-only", action="store_true", help="skip the quality, which takes ten minutes")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    ModelLoader().load(MODEL_CHANNELS["subject"], download=True)
    reference = ReferenceModel()
    report_time(arguments.data, reference)
    if not arguments.timing_only:
        report_quality(arguments.data, reference)


if __name__ == "__main__":
    main()
