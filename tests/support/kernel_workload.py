"""Runs every job on small inputs, and prints the kernel signatures that each one loads, as in `manifest.json`."""

import json
import sqlite3
import sys
from pathlib import Path

import numpy as np
from numba.core import event
from PIL import Image

import sqlcbir
from sqlcbir.jit import compiler
from sqlcbir.jit.manifest import encode_type
from sqlcbir.matching.pixels.alignment import remap_plane
from sqlcbir.models.numpy_backend import NUMPY_BACKEND
from sqlcbir.models.registry import TEXT_CHANNEL
from sqlcbir.models.transformer import HEAD_SIZE, apply_encoder, get_encoder_shapes
from sqlcbir.scoring import text
from sqlcbir.search.query.methods import METHODS
from tests.support.synthetic_images import make_textured_image


class CompileDepth(event.Listener):
    """Counts the compilations in progress. A kernel that is loaded during one is called by another kernel."""

    value = 0

    def on_start(self, compile_event):
        self.value += 1

    def on_end(self, compile_event):
        self.value -= 1


def write_images(directory):
    (directory / "images").mkdir()
    for seed in range(4):
        make_textured_image(seed).save(directory / f"images/{seed}.jpg", quality=95)
    with Image.open(directory / "images/0.jpg") as image:
        image.resize((450, 300)).save(directory / "images/small.jpg", quality=80)
        image.save(directory / "images/resaved.jpg", quality=70, progressive=True)
        image.rotate(90, expand=True).save(directory / "images/turned.png")
        image.crop((50, 40, 450, 340)).save(directory / "images/crop.jpg")
        image.crop((100, 20, 520, 330)).rotate(3).save(directory / "query.jpg")
    content = (directory / "images/1.jpg").read_bytes()
    (directory / "images/cut.jpg").write_bytes(content[: len(content) // 2] + b"\xff\xd9")


def run_other_searches(collection):
    collection.search(id=1, explain=True)
    for options in {"unlike_id": 2}, {"any_orientation": True}, {"color": "red"}, {"weights": "own=1,color=1"}:
        collection.search(id=1, explain=True, **options)
    collection.search(id=[1, 2])
    collection.search(id=1, where="id % 2")
    for method in METHODS:
        collection.search(id=1, method=method)
        collection.search(id=1, k=10_000, method=method, group_by="width")
    collection.search(color="red")
    collection.search(sketch=Image.new("RGB", (8, 8), "red"))
    list(collection.neighbors())


def run_sql_functions(connection):
    connection.execute(
        """SELECT cbir_sim(features, features), cbir_explain(features, features), cbir_cluster_sim(features, features),
            cbir_centroid_distance(features, features), cbir_histogram_distance(features, features),
            cbir_color_sim(features, 'red'), cbir_vq_code(features)
        FROM cbir_images"""
    ).fetchall()


def run_jobs(directory):
    """Run the jobs in order, and yield each one's name before it starts."""
    write_images(directory)
    connection = sqlite3.connect(directory / "photos.db", isolation_level=None)
    collection = sqlcbir.Collection(connection)
    yield "ingest"
    collection.ingest(directory / "images", workers=1)
    yield "search"
    collection.search(directory / "query.jpg")
    yield "lookup"
    collection.lookup(directory / "query.jpg")
    remap_plane(np.zeros((4, 4), np.float32), np.eye(3), np.ones((2, 2, 2), np.float32))  # As for a curled print.
    yield "duplicates"
    collection.lookup(directory / "images/small.jpg")
    for kind in "copy", "edit", "shot":
        collection.duplicates(kind=kind)
    collection.audit(label="id % 2", split="iif(id > 4, 'test', 'train')")
    yield "other searches"
    collection.set_vectors("own", list(range(1, 8)), np.eye(7))
    run_other_searches(collection)
    yield "large searches"
    for chunk in range(1, 5):
        connection.execute(
            "INSERT INTO cbir_images (id, path, features) SELECT id + 4096 * ?1, path || ?1, features "
            "FROM cbir_images WHERE id < 8",
            (chunk,),
        )
    run_other_searches(collection)
    yield "sql"
    run_sql_functions(connection)
    yield "models"
    shapes = get_encoder_shapes(HEAD_SIZE)
    weights = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    apply_encoder(NUMPY_BACKEND, np.ones((2, 3, HEAD_SIZE), np.float32), weights, "erf")
    yield "words"
    query = np.zeros(2 * TEXT_CHANNEL.size, np.int16), 1.0, 0.0
    text.compute_text_similarities(np.frombuffer(bytes(TEXT_CHANNEL.size), np.uint8)[None], np.arange(1), *query)
    text.compute_blob_text_similarity(b"", *query, b"tag")


def record_jobs(directory):
    jobs, depth, load_overload = {}, CompileDepth(), compiler._DispatcherCache.load_overload
    event.register("numba:compile", depth)

    def record_and_load(cache, argument_types, target_context):
        if not depth.value:
            next(reversed(jobs.values())).append([cache.name, *map(encode_type, argument_types)])
        return load_overload(cache, argument_types, target_context)

    compiler._DispatcherCache.load_overload = record_and_load
    for job in run_jobs(directory):
        jobs[job] = []
    return jobs


if __name__ == "__main__":
    print(json.dumps(record_jobs(Path(sys.argv[1]))))
