"""Runs extraction tasks in parallel, on local workers or on any executor, preserving their order."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, nullcontext
from itertools import chain
from typing import cast

import numpy as np
from PIL import Image

from sqlcbir.descriptors.extract import extract_features
from sqlcbir.errors import CbirError
from sqlcbir.filesystem.content import read_content
from sqlcbir.ingest.context import ROWS_PER_TRANSACTION, IngestContext
from sqlcbir.ingest.extraction.worker import (
    ExtractedImage,
    ExtractionResult,
    ExtractionTask,
    finish_extraction,
    start_extraction,
)
from sqlcbir.ingest.extraction.worker_client import DecoderClient
from sqlcbir.jit import Kernel
from sqlcbir.models.numpy_backend import NumpyBackend
from sqlcbir.models.remote import RemoteModel

# About this much work is lost if the process is killed.
_COMMIT_INTERVAL_SECONDS = 1.0
# Replaces `ROWS_PER_TRANSACTION` if a model runs on this process's CPU, which takes far longer than the extraction.
_MODEL_ROWS_PER_TRANSACTION = 32
# A batch is up to 0.1 s of work, which amortizes the overhead of a task (2 ms on Dask) and of a cold cache.
_MAX_BATCH_FILES = 16
_MAX_BATCH_BYTES = 8 << 20
# Enough to keep the workers busy while results are written, or while one slow file blocks the queue.
_QUEUED_BATCHES_PER_WORKER = 6
_POLL_INTERVAL_SECONDS = 0.5
# Above this file count, features are extracted in the subprocesses. That avoids contention for the GIL, but each
# subprocess takes 0.5 s to load the kernels.
_SUBPROCESS_EXTRACTION_THRESHOLD = 1500

_thread_state = threading.local()


def run_tasks[Key](
    tasks: Iterable[tuple[Key, ExtractionTask]],
    task_count: int,
    context: IngestContext,
    progress: Callable[[int, int], None],
) -> Generator[list[tuple[Key, ExtractionResult]]]:
    """Yield (key, result) for each (key, task) in `tasks`, in order, and in one list per transaction.

    `tasks` has at most `task_count` items, and is read on the calling thread. `context.executor` also runs the
    models. Without one, the tasks run on local workers, and the caller runs the models while they decode ahead.
    `progress` is called with the number of finished tasks and `task_count`.
    """
    workers, executor, channels = context.workers, context.executor, context.enabled_channels
    remote_models = [channel.make_remote_model() for channel in channels if executor]
    max_batch_files = _MAX_BATCH_FILES
    if remote_models:  # A batch then takes seconds, so a short run needs smaller ones to occupy every worker.
        max_batch_files = min(max_batch_files, 1 + task_count // (workers * _QUEUED_BATCHES_PER_WORKER))
    batches = _split_into_batches(tasks, max_batch_files)
    if not (first_batch := next(batches, None)):
        return
    _, first_task = first_batch[0]
    # An unusable device raises here, before any row is written.
    backends = [item.select_backend() for item in channels if item.name in first_task.preprocessors and not executor]
    progress(0, task_count)
    _compile_kernels(first_task)
    # A model on the CPU is slower than the workers, so a long queue would only fill the memory with its inputs.
    max_row_count, queue_length = (
        (_MODEL_ROWS_PER_TRANSACTION, workers + 2)
        if any(isinstance(backend, NumpyBackend) for backend in backends)
        else (ROWS_PER_TRANSACTION, workers * _QUEUED_BATCHES_PER_WORKER)
    )
    extracts_in_subprocess = (
        workers > 1 and task_count > _SUBPROCESS_EXTRACTION_THRESHOLD and Kernel.is_disk_cache_available
    )
    pending: list[tuple[Key, ExtractionResult]] = []
    finished_count, last_commit_time = 0, time.monotonic()
    with (
        nullcontext(executor) if executor else _start_local_executor(workers, extracts_in_subprocess) as pool,
        closing(
            _run_batches(pool, chain([first_batch], batches), queue_length, pool is executor, remote_models)
        ) as result_batches,
    ):
        for results in result_batches:
            pending += results
            finished_count += len(results)
            is_commit_due = (
                finished_count == task_count or time.monotonic() - last_commit_time > _COMMIT_INTERVAL_SECONDS
            )
            if pending and (is_commit_due or len(pending) >= max_row_count):
                yield pending
                pending, last_commit_time = [], time.monotonic()
            progress(finished_count, task_count)
    if pending:
        yield pending


def extract_batch(tasks: Sequence[ExtractionTask], models: Sequence[RemoteModel]) -> list[ExtractionResult]:
    """Decode the images of `tasks` in this thread's subprocess, finish the extraction, and run `models`.

    This is one executor job.
    """
    if not hasattr(_thread_state, "decoder"):
        _thread_state.decoder = DecoderClient()
    results = [finish_extraction(result) for result in _thread_state.decoder.decode_batch(tasks)]
    for model in models:
        images = [item for item in results if isinstance(item, ExtractedImage) and model.name in item.model_inputs]
        embeddings = (
            model.embed([cast(Image.Image, item.model_inputs[model.name]) for item in images]) if images else []
        )
        for image, embedding in zip(images, embeddings, strict=True):
            image.model_inputs[model.name] = embedding
    return results


def _compile_kernels(task: ExtractionTask) -> None:
    """Compile the JIT kernels of `task`: once for all local workers, and on the thread that Ctrl-C can interrupt."""
    pixels = np.zeros((8, 8, 3), np.uint8)
    if task.kind in ("new", "video"):
        extract_features(pixels)
    extractors = [extractor for extractor in task.extractors if extractor.finish and extractor.needs_pixels]
    finish_extraction(start_extraction(pixels, ExtractionTask(b"", extractors, {}, "thumbnail")))


@contextmanager
def _start_local_executor(workers: int, extracts_in_subprocess: bool) -> Iterator[Executor]:
    """Yield a thread pool in which each thread has one decoder subprocess.

    Features are extracted in the subprocess if `extracts_in_subprocess` is true, and otherwise on the thread.
    """
    decoders: list[DecoderClient] = []

    def initialize_thread() -> None:
        _thread_state.decoder = DecoderClient(extracts_in_subprocess)
        decoders.append(_thread_state.decoder)

    executor = ThreadPoolExecutor(workers, "sqlcbir", initialize_thread)
    try:
        yield executor
    finally:
        for decoder in decoders:
            decoder.interrupt()
        executor.shutdown(cancel_futures=True)
        for decoder in decoders:
            decoder.close()


def _run_batches[Key](
    executor: Executor,
    batches: Iterable[list[tuple[Key, ExtractionTask]]],
    queue_length: int,
    reads_files: bool,
    models: Sequence[RemoteModel],
) -> Generator[list[tuple[Key, ExtractionResult]]]:
    """Submit `batches` to `executor`, at most `queue_length` at a time. Yield the results in order, or [] if waiting.

    If `reads_files` is true, files are read here, because the executor's machines may not have them.
    """
    pending: deque[tuple[list[Key], Future[list[ExtractionResult]]]] = deque()

    def finish_oldest() -> Iterator[list[tuple[Key, ExtractionResult]]]:
        keys, future = pending[0]
        while not future.cancelled() and not wait([future], _POLL_INTERVAL_SECONDS).done:
            yield []
        pending.popleft()
        with _wrap_worker_errors():
            results = future.result()
        yield list(zip(keys, results, strict=True))

    try:
        for batch in batches:
            tasks = [
                task._replace(source=read_content(task.source))
                if reads_files and isinstance(task.source, str)
                else task
                for _, task in batch
            ]
            with _wrap_worker_errors():
                pending.append(([key for key, _ in batch], executor.submit(extract_batch, tasks, models)))
            while pending and (len(pending) >= queue_length or pending[0][1].done()):
                yield from finish_oldest()
        while pending:
            yield from finish_oldest()
    finally:
        for _, future in pending:
            future.cancel()


@contextmanager
def _wrap_worker_errors() -> Iterator[None]:
    """Convert executor exceptions to `CbirError`. A bad file is a result, so an exception means a worker failure."""
    try:
        yield
    except CbirError:
        raise
    except Exception as error:
        raise CbirError(f"The workers failed or were lost: {error!r}. Ingest again to resume.") from error


def _split_into_batches[Key](
    tasks: Iterable[tuple[Key, ExtractionTask]], max_file_count: int
) -> Iterator[list[tuple[Key, ExtractionTask]]]:
    batch, byte_count = [], 0
    for key, task in tasks:
        batch.append((key, task))
        byte_count += task.byte_count
        if len(batch) == max_file_count or byte_count >= _MAX_BATCH_BYTES:
            yield batch
            batch, byte_count = [], 0
    if batch:
        yield batch
