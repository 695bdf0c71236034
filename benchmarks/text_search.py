"""Compares text search with the reference, SigLIP 2 at 224 px in transformers, and custom vectors with Faiss.

    python -m benchmarks.text_search DATA [--only quality]

Both sides run on one thread. The reference model needs the `reference` extra.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import json
import sys
import tempfile
from functools import cache
from pathlib import Path
from unittest.mock import patch

import apsw
import click
import numpy as np
from PIL import Image

import sqlcbir
from benchmarks.support.timing import (
    COMPARISON_COLUMNS,
    SQLCBIR_COMMAND,
    get_cpu_time,
    measure_peak_memory,
    print_comparison,
    print_heading,
    print_row,
    run_command,
    time_interleaved,
)
from sqlcbir.descriptors.serialization.quantization import quantize_vectors
from sqlcbir.descriptors.serialization.sections import update_sections
from sqlcbir.models.loader import ModelLoader
from sqlcbir.models.registry import TEXT_CHANNEL
from sqlcbir.search.evaluation import compute_ranking_metrics

REFERENCE_SEARCH_SCRIPT = f"""
import sys, numpy, torch
from transformers import AutoModel, AutoTokenizer
model = AutoModel.from_pretrained("{TEXT_CHANNEL.repository}")
tokenizer = AutoTokenizer.from_pretrained("{TEXT_CHANNEL.repository}")
with torch.inference_mode():
    tokens = tokenizer([sys.argv[2]], padding="max_length", max_length=64, return_tensors="pt")
    vector = model.text_model(input_ids=tokens["input_ids"]).pooler_output[0].numpy()
print(numpy.argsort(-numpy.load(sys.argv[1]) @ vector)[:14])
"""


@cache
def _load_reference_model():
    from transformers import AutoModel, AutoProcessor

    return AutoModel.from_pretrained(TEXT_CHANNEL.repository).requires_grad_(False), AutoProcessor.from_pretrained(
        TEXT_CHANNEL.repository
    )


def _embed_reference_images(paths):
    model, processor = _load_reference_model()
    batches = (
        [Image.open(path).convert("RGB") for path in paths[start : start + 8]] for start in range(0, len(paths), 8)
    )
    pixels = (processor(images=batch, return_tensors="pt")["pixel_values"] for batch in batches)
    vectors = np.vstack([model.vision_model(pixel_values=batch).pooler_output for batch in pixels])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _embed_reference_texts(texts):
    model, processor = _load_reference_model()
    tokens = processor(text=texts, padding="max_length", max_length=64, return_tensors="pt")
    return model.text_model(input_ids=tokens["input_ids"]).pooler_output.numpy()


def report_quality(data_directory, output_directory):
    """Report the mAP on evenly sampled datasets, with each class directory's name as its query."""
    objects = json.loads(Path(__file__).with_name("object_names.json").read_text())["names"]
    datasets = {
        "caltech": (3, lambda name: name.lower().replace("_", " ")),
        "wang": (10, str),
        "cars": (1, "a {} car".format),
        "objects": (2, objects.get),
    }
    print_heading("Search by words: mAP", "photos", "how many", "sqlcbir", "the plain model")
    for name, (step, make_query) in datasets.items():
        paths = sorted(data_directory.glob(f"{name}/*/*"))[::step]
        labels = np.array([make_query(path.parent.name) or "" for path in paths])
        texts = sorted(set(labels.tolist()) - {""})
        collection = sqlcbir.Collection(apsw.Connection(str(output_directory / f"words-{name}.db")))
        collection.add(enumerate(paths), text=True)
        sqlcbir_rankings = [[int(match.path) for match in collection.search(text=text, k=len(paths))] for text in texts]
        np.save(output_directory / f"words-{name}.npy", vectors := _embed_reference_images(paths))
        reference_rankings = np.argsort(-_embed_reference_texts(texts) @ vectors.T)
        map_scores = [
            np.mean(
                [
                    compute_ranking_metrics(labels[order] == text, 1)[2]
                    for text, order in zip(texts, orders, strict=True)
                ]
            )
            for orders in (sqlcbir_rankings, reference_rankings)
        ]
        print_row(name, len(paths), *(f"{map_score:.3f}" for map_score in map_scores))


def report_costs(data_directory, output_directory):
    """Report the time and peak memory of ingest and of a text search, against the reference model."""
    paths, database = sorted(data_directory.glob("wang/*/*"))[::42], output_directory / "costs.db"
    collection = sqlcbir.Collection(apsw.Connection(str(database)))
    implementations = {
        "sqlcbir": lambda: collection.add(enumerate(paths), text=True),
        "reference": lambda: _embed_reference_images(paths),
    }
    time_interleaved(implementations, 1)  # This loads both models.
    sqlcbir_seconds, reference_seconds = (
        elapsed / len(paths) for elapsed in time_interleaved(implementations, 2, get_cpu_time).values()
    )
    print_heading("Words: costs", *COMPARISON_COLUMNS)
    print_comparison(
        "CPU time to decode and store a Wang image, every channel",
        sqlcbir_seconds,
        "the plain model",
        reference_seconds,
        max_time_ratio=0.45,
    )
    np.save(output_directory / "costs.npy", collection.vectors("text")[1])
    commands = [
        (*SQLCBIR_COMMAND, "search", database, "--text", "a red bus"),
        (sys.executable, "-c", REFERENCE_SEARCH_SCRIPT, output_directory / "costs.npy", "a red bus"),
    ]
    sqlcbir_seconds, reference_seconds = time_interleaved(
        {command: lambda command=command: run_command(*command) for command in commands}, 3
    ).values()
    print_comparison(
        "a whole `search --text`", sqlcbir_seconds, "a transformers script", reference_seconds, max_time_ratio=0.5
    )
    sqlcbir_mb, reference_mb = (measure_peak_memory(*command) / 1e6 for command in commands)
    print_row(
        "its peak memory",
        f"{sqlcbir_mb:.0f} MB",
        f"{reference_mb:.0f} MB",
        f"{sqlcbir_mb / reference_mb:.2f}×",
        "at most 0.5×",
    )


def report_large_search(data_directory, output_directory, image_count=1_000_000):
    """Report the time of a text search over `image_count` real embeddings with added noise.

    Neither side prunes rows, so only the number of vectors affects the time.
    """
    import faiss

    collection = sqlcbir.Collection(connection := apsw.Connection(":memory:"))
    collection.add(enumerate(sorted(data_directory.glob("wang/*/*"))[::42]), text=True)
    real_vectors, features, tag = (
        collection.vectors("text")[1],
        sqlcbir.features(Image.new("RGB", (8, 8))),
        ModelLoader().load(TEXT_CHANNEL).tag,
    )
    faiss_index = faiss.IndexScalarQuantizer(
        real_vectors.shape[1], faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT
    )
    noise = np.random.default_rng(0).standard_normal((20_000, real_vectors.shape[1]), np.float32) / 50
    for start in range(0, image_count, len(noise)):
        vectors = np.resize(real_vectors, noise.shape) + np.roll(noise, start // len(noise), axis=1)
        if not start:
            faiss_index.train(vectors)
        faiss_index.add(vectors)
        blobs = (
            update_sections(features, {"text": tag + row.tobytes()}) for row in quantize_vectors(vectors, TEXT_CHANNEL)
        )
        with connection:
            connection.executemany(
                "INSERT INTO cbir_images (path, features) VALUES (? || 'x', ?)", enumerate(blobs, start)
            )
    text = "a red bus"
    sql_cursor = connection.execute(
        "SELECT id FROM cbir_images ORDER BY cbir_text_sim(features, ?) DESC, id LIMIT 20", [text]
    )
    assert [(match.id,) for match in collection.search(text=text, k=20)] == sql_cursor.fetchall()
    vector = ModelLoader().load_text_encoder().embed_text(text)[None]
    times = time_interleaved(
        {"sqlcbir": lambda: collection.search(text=text, k=20), "faiss": lambda: faiss_index.search(vector, 20)}, 9
    )
    print_heading(f"The exact top 20 of {image_count:,}, with the words encoded beforehand", *COMPARISON_COLUMNS)
    print_comparison("by words", times["sqlcbir"], "Faiss, flat, 8 bits", times["faiss"], min_speedup=2)


def report_custom_vectors(data_directory, output_directory, image_count=100_000):
    """Report the recall at 10 and the search time for `image_count` random custom vectors."""
    import faiss

    collection = sqlcbir.Collection(apsw.Connection(":memory:"))
    ids = np.array(collection.add(enumerate([sqlcbir.features(Image.new("RGB", (8, 8)))] * image_count)))
    random = np.random.default_rng(0)
    print_heading(
        f"The user's vectors among {image_count:,}",
        "vectors",
        "top 10 shared with float cosine",
        "a search",
        "Faiss, flat",
    )
    for width, offset in (512, 0), (512, 10), (16, 0):
        vectors = random.standard_normal((image_count + 50, width), np.float32) + offset
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        stored, queries, name = vectors[:image_count], vectors[image_count:], f"v{width}_{offset}"
        collection.set_vectors(name, ids, stored)
        expected_ids = ids[np.argsort(-queries.astype(float) @ stored.T)[:, :10]]
        faiss_index = faiss.IndexFlatIP(width)
        faiss_index.add(stored)
        operations = {
            "sqlcbir": lambda name=name, queries=queries: [
                collection.search(vectors={name: query}, k=10) for query in queries
            ],
            "faiss": lambda faiss_index=faiss_index, queries=queries: [
                faiss_index.search(query[None], 10) for query in queries
            ],
        }
        recalls = [
            len({match.id for match in matches} & set(top_ids)) / 10
            for matches, top_ids in zip(operations["sqlcbir"](), expected_ids, strict=True)
        ]
        times = (f"{elapsed / len(queries) * 1e3:.1f} ms" for elapsed in time_interleaved(operations, 3).values())
        print_row(f"{width} normal values around {offset}", f"{np.mean(recalls):.3f}", *times)
        collection.drop_vectors(name)


BENCHMARKS = {
    "quality": report_quality,
    "costs": report_costs,
    "million": report_large_search,
    "own-vectors": report_custom_vectors,
}


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--only", type=click.Choice(list(BENCHMARKS)), multiple=True, default=list(BENCHMARKS))
@click.option(
    "--keep", type=click.Path(exists=True, path_type=Path), help="A directory in which to keep the databases."
)
def main(data, only, keep):
    ModelLoader().load(TEXT_CHANNEL, download=True)
    # A large scan would use every core.
    with tempfile.TemporaryDirectory() as temp_directory, patch("os.process_cpu_count", lambda: 1):
        for name in only:
            BENCHMARKS[name](data, keep or Path(temp_directory))


if __name__ == "__main__":
    main()
