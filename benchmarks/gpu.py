"""Compares `ingest --text` on a CUDA GPU with transformers scripts that embed the same files on it.

    python -m benchmarks.gpu DATA [--model DIRECTORY] [--count N]

The scripts run the model at its own 224 px, in float16 and in batches of 128, and store nothing. No timing includes
loading a model. This needs the `reference` extra.
"""

import os
import shutil
import tempfile
from itertools import cycle, islice
from pathlib import Path

import apsw
import click
import torch
from PIL import Image
from torch.utils.data import DataLoader
from transformers import SiglipImageProcessor, SiglipVisionConfig, SiglipVisionModel

import sqlcbir
from benchmarks.support.timing import COMPARISON_COLUMNS, print_comparison, print_heading, time_call, time_interleaved
from sqlcbir.ingest.context import resolve_worker_count
from sqlcbir.models.checkpoints import locate_hub_checkpoint
from sqlcbir.models.devices import select_backend
from sqlcbir.models.loader import ModelLoader
from sqlcbir.models.registry import TEXT_CHANNEL

BATCH_SIZE = 128
PROCESSOR = SiglipImageProcessor(resample=Image.Resampling.BILINEAR)
WORKER_COUNT = resolve_worker_count(None)


def preprocess_files(paths):
    return PROCESSOR([Image.open(path).convert("RGB") for path in paths], return_tensors="pt")["pixel_values"].half()


@torch.inference_mode()
def embed_batches(network, batches):
    return torch.cat([network(batch.to(network.device, non_blocking=True)).pooler_output for batch in batches]).cpu()


def embed_files(network, paths, worker_count):
    # The batches shrink if there are too few files to occupy every worker.
    batch_size = min(BATCH_SIZE, max(1, len(paths) // (4 * worker_count or 1)))
    options = {"num_workers": worker_count, "multiprocessing_context": "fork"} if worker_count else {}
    return embed_batches(
        network, DataLoader(paths, batch_size, collate_fn=preprocess_files, pin_memory=True, **options)
    )


def report_model(network, model_directory, paths, device):
    """Compare the time from preprocessed pixels in host memory to embeddings in host memory."""
    encoder, paths = ModelLoader(model_directory).load(TEXT_CHANNEL), list(islice(cycle(paths), 8 * BATCH_SIZE))
    backend = select_backend(TEXT_CHANNEL, encoder, device)
    model_inputs = [encoder.preprocess(Image.open(path).convert("RGB")) for path in paths]
    batches = preprocess_files(paths).pin_memory().split(BATCH_SIZE)
    operations = {
        "sqlcbir": lambda: encoder.embed(model_inputs, backend),
        "reference": lambda: embed_batches(network, batches),
    }
    sqlcbir_seconds, reference_seconds = (elapsed / len(paths) for elapsed in time_interleaved(operations, 7).values())
    print_heading(f"Time of an image on {backend.description}, with {WORKER_COUNT} workers", *COMPARISON_COLUMNS)
    print_comparison("the model alone", sqlcbir_seconds, "transformers", reference_seconds, min_speedup=2)


def report_ingest(network, model_directory, label, sources, count, device):
    """Compare a first ingest, and the addition of the channel to stored images, on `count` copies of `sources`."""
    with tempfile.TemporaryDirectory() as directory:
        os.mkdir(photo_directory := f"{directory}/photos")
        paths = [
            shutil.copy(source, f"{photo_directory}/{index}.jpg")
            for index, source in enumerate(islice(cycle(sources), count))
        ]
        collection = sqlcbir.Collection(apsw.Connection(f"{directory}/photos.db"), models=model_directory)

        def time_ingest():
            return time_call(lambda: collection.ingest(photo_directory, text=True, device=device)) / count

        ingest_seconds = time_ingest()
        collection.drop_vectors("text")
        backfill_seconds = time_ingest()
        assert len(collection.vectors("text")[0]) == count
        serial_paths = paths[: count // 8]
        serial_seconds = time_call(lambda: embed_files(network, serial_paths, 0)) / len(serial_paths)
        parallel_seconds = time_call(lambda: embed_files(network, paths, WORKER_COUNT)) / count
    for job, seconds in ("add `--text` to stored images", backfill_seconds), ("a whole ingest", ingest_seconds):
        print_comparison(f"{label}: {job}", seconds, "a batched script", serial_seconds, min_speedup=2)
        print_comparison(f"{label}: {job}", seconds, "with DataLoader workers", parallel_seconds, min_speedup=2)


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--model", "model_directory", help="The checkpoint's directory. Default: the downloaded one.")
@click.option("--count", default=16_000, help="The number of Wang images. A tenth as many camera files are used.")
@click.option("--device", default="cuda")
def main(data, model_directory, count, device):
    model_directory = model_directory or locate_hub_checkpoint(TEXT_CHANNEL, download=True)
    network = SiglipVisionModel.from_pretrained(model_directory, config=SiglipVisionConfig(), dtype=torch.float16)
    network, wang_paths = network.to(device), sorted(data.glob("wang/*/*"))
    sqlcbir.Collection(apsw.Connection(":memory:")).add(enumerate(wang_paths[:1]))  # Compiles the kernels.
    report_model(network, model_directory, wang_paths, device)
    report_ingest(network, model_directory, "Wang", wang_paths, count, device)
    report_ingest(network, model_directory, "camera", sorted(data.glob("camera/*.jpg")), count // 10, device)


if __name__ == "__main__":
    main()
