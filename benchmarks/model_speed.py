"""Times the model channels on the CPU: against ONNX Runtime, on one and two Dask workers, and against another release.

    python -m benchmarks.model_speed onnx DATA [--count 32]
    python -m benchmarks.model_speed dask DATA [--count 96]
    python -m benchmarks.model_speed search DATA CHECKOUT

Each process runs on one thread. `search` needs the libraries that CHECKOUT's `subject` channel uses.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import tempfile
from itertools import batched
from pathlib import Path

import apsw
import click
import numpy as np
from PIL import Image

import sqlcbir
from benchmarks.support.timing import (
    COMPARISON_COLUMNS,
    SQLCBIR_COMMAND,
    measure_peak_memory,
    print_comparison,
    print_heading,
    print_row,
    run_command,
    time_call,
    time_interleaved,
)
from sqlcbir.models.devices import select_backend
from sqlcbir.models.loader import ModelLoader
from sqlcbir.models.registry import TEXT_CHANNEL

DIRECTORY_TYPE = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
ROUND_COUNT = 3


def sample_paths(data_directory, count):
    paths = sorted(data_directory.glob("wang/*/*"))
    return paths[:: len(paths) // count][:count]


def build_onnx_session():
    """Return a float32 ViT-B/32 at 256 px, which has 64 tokens. Its weights are random, which does not affect speed."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    random, nodes, initializers = np.random.default_rng(0), [], []

    def add_constant(array):
        initializers.append(numpy_helper.from_array(array, f"constant{len(initializers)}"))
        return initializers[-1].name

    def add_weights(*shape):
        return add_constant(0.02 * random.standard_normal(shape, np.float32))

    def add_node(operator, *inputs, **attributes):
        nodes.append(helper.make_node(operator, inputs, [f"value{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def add_linear(tokens, input_width, output_width):
        return add_node(
            "Add", add_node("MatMul", tokens, add_weights(input_width, output_width)), add_weights(output_width)
        )

    def add_norm(tokens):
        return add_node("LayerNormalization", tokens, add_constant(np.ones(768, np.float32)), add_weights(768))

    tokens = add_node("Conv", "pixels", add_weights(768, 3, 32, 32), strides=[32, 32])
    tokens = add_node("Transpose", add_node("Reshape", tokens, add_constant(np.array([0, 768, 64]))), perm=[0, 2, 1])
    tokens = add_node("Add", tokens, add_weights(64, 768))
    for _ in range(12):
        # The fused operators are those that ONNX Runtime's transformer optimizer produces.
        attended = add_node(
            "Attention",
            add_norm(tokens),
            add_weights(768, 2304),
            add_weights(2304),
            domain="com.microsoft",
            num_heads=12,
        )
        tokens = add_node("Add", tokens, add_linear(attended, 768, 768))
        tokens = add_node(
            "Add", tokens, add_linear(add_node("Gelu", add_linear(add_norm(tokens), 768, 3072)), 3072, 768)
        )
    output = add_linear(add_norm(add_node("Gather", tokens, add_constant(np.array(0)), axis=1)), 768, 512)
    graph = helper.make_graph(
        nodes,
        "vit",
        [helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["batch", 3, 256, 256])],
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)],
        initializers,
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


@click.group(help=__doc__)
def main():
    pass


@main.command("onnx")
@click.argument("data", type=DIRECTORY_TYPE)
@click.option("--count", default=32)
def compare_with_onnx(data, count):
    paths, session = sample_paths(data, count), build_onnx_session()
    encoder = ModelLoader().load(TEXT_CHANNEL, download=True)

    def preprocess_for_onnx():
        images = [Image.open(path).convert("RGB").resize((256, 256), Image.Resampling.BICUBIC) for path in paths]
        return [(np.array(batch).transpose(0, 3, 1, 2) / np.float32(127.5) - 1).copy() for batch in batched(images, 16)]

    def run_onnx(batches):
        return [session.run(None, {"pixels": batch}) for batch in batches]

    def store_images(paths):
        sqlcbir.Collection(apsw.Connection(":memory:")).add(enumerate(paths), text=True, device="cpu")

    batches, model_inputs = preprocess_for_onnx(), [encoder.preprocess(Image.open(path)) for path in paths]
    store_images(paths[:1])  # Loads the kernels and the weights.
    run_onnx(batches[:1])
    backend = select_backend(TEXT_CHANNEL, encoder, "cpu")
    operations = {
        "float": lambda: encoder.embed(model_inputs),
        "model": lambda: encoder.embed(model_inputs, backend),
        "onnx model": lambda: run_onnx(batches),
        "file": lambda: store_images(paths),
        "onnx file": lambda: run_onnx(preprocess_for_onnx()),
    }
    times = {name: seconds / count for name, seconds in time_interleaved(operations, ROUND_COUNT).items()}
    print_heading("`--text` on one thread, for a Wang image", *COMPARISON_COLUMNS)
    for label, name, peer_name, min_speedup in [
        ("the model in float32", "float", "onnx model", 0.8),
        (f"the model as ingest runs it, on {backend.description}", "model", "onnx model", 1),
        ("from the file; sqlcbir also computes and stores every channel", "file", "onnx file", 1),
    ]:
        print_comparison(label, times[name], "ONNX Runtime, 64 tokens", times[peer_name], min_speedup)


@main.command("dask")
@click.argument("data", type=DIRECTORY_TYPE)
@click.option("--count", default=96)
def compare_worker_counts(data, count):
    from distributed import Client, LocalCluster

    paths = sample_paths(data, count)
    ModelLoader().load(TEXT_CHANNEL, download=True)
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        addresses = list(client.nthreads())

        def run_ingest(paths, addresses):
            executor = client.get_executor(pure=False, workers=addresses)
            collection = sqlcbir.Collection(apsw.Connection(":memory:"))
            report = collection.ingest(*paths, text=True, device="cpu", executor=executor, workers=len(addresses))
            assert report.text_added == len(paths)

        for address in addresses:  # Loads each worker's kernels and weights.
            run_ingest(paths[:1], [address])
        one_worker_seconds = time_call(lambda: run_ingest(paths, addresses[:1]))
        two_workers_seconds = time_call(lambda: run_ingest(paths, addresses))
    print_heading(f"`--text` on Dask, for {count} Wang images", *COMPARISON_COLUMNS)
    print_comparison("two workers", two_workers_seconds, "one worker", one_worker_seconds, min_speedup=1.8)


@main.command("search")
@click.argument("data", type=DIRECTORY_TYPE)
@click.argument("other", type=DIRECTORY_TYPE)
def compare_with_release(data, other):
    paths, commands = sample_paths(data, 10), {}
    with tempfile.TemporaryDirectory() as directory:
        for index, checkout in enumerate([Path(__file__).parent.parent, other]):
            program, database = ("env", "-C", checkout, "PYTHONPATH=", *SQLCBIR_COMMAND), f"{directory}/{index}.db"
            run_command(*program, "ingest", database, *paths, "--subject")
            commands[checkout] = *program, "search", database, paths[0], "--weights", "subject=1"
        # These runs also compile any kernel that the searches need.
        for command in commands.values():
            run_command(*command)
        size, other_size = (measure_peak_memory(*command) / 1e6 for command in commands.values())
        operations = {name: lambda command=command: run_command(*command) for name, command in commands.items()}
        seconds, other_seconds = time_interleaved(operations, ROUND_COUNT).values()
    print_heading("A whole `search query.jpg --weights subject=1`", *COMPARISON_COLUMNS)
    print_comparison("time", seconds, other.name, other_seconds, max_time_ratio=0.333)
    print_row("peak memory", f"{size:.0f} MB", f"{other_size:.0f} MB", f"{size / other_size:.2f}×", "at most 0.333×")


if __name__ == "__main__":
    main()
