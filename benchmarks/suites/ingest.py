"""Times ingest against `imagehash.phash` and a directory walk, and measures how costs scale with collection size."""

import os
import shutil
import tempfile
from concurrent.futures import Executor, Future
from contextlib import closing
from functools import partial
from pathlib import Path

import apsw
import imagehash
from PIL import Image, ImageOps

import sqlcbir
from benchmarks import mean_shift
from benchmarks.support.dng import build_dng
from benchmarks.support.synthetic_corpus import SyntheticCorpus
from benchmarks.support.timing import (
    COMPARISON_COLUMNS,
    SQLCBIR_COMMAND,
    get_cpu_time,
    print_comparison,
    print_heading,
    print_row,
    remove_file,
    run_command,
    time_call,
    time_interleaved,
)


def _run_on_collection(path, operation):
    with closing(apsw.Connection(str(path))) as connection:
        return operation(sqlcbir.Collection(connection))


def _ingest(path, *directories, **options):
    _run_on_collection(remove_file(path), lambda collection: collection.ingest(*directories, **options))


def _decode_draft(path):
    with Image.open(path) as image:
        image.draft("RGB", (192, 192))
        image.load()


def _replicate_files(files, directory, copy_count):
    """Copy `files` into `directory` `copy_count` times. Six files are too few to amortize a worker's startup."""
    directory.mkdir()
    return [shutil.copy(file, directory / f"{index}-{file.name}") for index in range(copy_count) for file in files]


def report_ingest_speed(corpus: SyntheticCorpus, sizes):
    """Report the CPU time per image against phash and a decode, and the wall time with one and two workers."""
    print_heading("Ingest, everything stored: CPU time an image, child processes included", *COMPARISON_COLUMNS)
    with tempfile.TemporaryDirectory() as temp_directory:
        database = Path(temp_directory, "new.db")
        baseline_jpegs = [
            file
            for file in sorted(corpus.data_directory.glob("camera/*.jpg"))
            if not Image.open(file).info.get("progressive")
        ]
        camera = Path(temp_directory, "camera")
        wang, enlarged = sorted(corpus.data_directory.glob("wang/*/*")), Path(temp_directory, "600")
        enlarged.mkdir()
        for file in wang:
            ImageOps.contain(Image.open(file), (600, 600)).save(enlarged / file.name, quality=88)
        for name, directory, files, target in [
            ("`camera/`", camera, _replicate_files(baseline_jpegs, camera, 30), {"min_speedup": 3}),
            ("Wang", corpus.data_directory / "wang", wang, {}),
            ("Wang at 600 px", enlarged, sorted(enlarged.iterdir()), {}),
        ]:
            contenders = {
                "`Collection.ingest`": lambda directory=directory: _ingest(database, directory, workers=1),
                "a whole `sqlcbir ingest` process": lambda directory=directory: run_command(
                    *SQLCBIR_COMMAND, "ingest", remove_file(database), directory, "--workers", 1
                ),
                "`lookup=False`": lambda directory=directory: _ingest(database, directory, workers=1, lookup=False),
                "phash": lambda files=files: [imagehash.phash(Image.open(file)) for file in files],
                "decode": lambda files=files: [_decode_draft(file) for file in files],
            }
            times = {
                variant: elapsed / len(files)
                for variant, elapsed in time_interleaved(contenders, 3, get_cpu_time).items()
            }
            for index, variant in enumerate(list(contenders)[:3]):
                print_comparison(
                    f"{name}, {variant}", times[variant], "`phash`", times["phash"], **({} if index else target)
                )
            print_comparison(
                f"{name}, `Collection.ingest`", times["`Collection.ingest`"], "a bare drafted decode", times["decode"]
            )

        raw_files = Path(temp_directory, "raw")
        raw_files.mkdir()
        for file in baseline_jpegs:
            with Image.open(file) as photo:
                (raw_files / f"{file.stem}.dng").write_bytes(build_dng(photo, photo))
        raw_files = _replicate_files(sorted(raw_files.iterdir()), Path(temp_directory, "raws"), 10)
        times = time_interleaved(
            {
                directory: lambda directory=directory: _ingest(database, directory, workers=1)
                for directory in (raw_files[0].parent, camera)
            },
            3,
            get_cpu_time,
        )
        raw_seconds, jpeg_seconds = (elapsed / len(list(directory.iterdir())) for directory, elapsed in times.items())
        print_comparison(
            "the same as uncompressed DNG, with a full-size preview",
            raw_seconds,
            "`camera/`",
            jpeg_seconds,
            max_time_ratio=2,
        )

        mean_shift_times = mean_shift.time_mean_shift(corpus.data_directory)
        print_comparison(
            "mean shift, 64 px, radius 4",
            mean_shift_times["sqlcbir_ms"] / 1e3,
            "OpenCV",
            mean_shift_times["opencv_ms"] / 1e3,
            min_speedup=3,
        )

        print_heading("Ingest: wall time", *COMPARISON_COLUMNS)
        for name, directories in (
            ("`camera/`, 180 files", [camera]),
            ("10,000 small files", corpus.ensure_directories(10_000)),
        ):
            times = time_interleaved(
                {
                    worker_count: lambda worker_count=worker_count, directories=directories: _ingest(
                        database, *directories, workers=worker_count
                    )
                    for worker_count in (1, 2)
                },
                3,
            )
            print_comparison(f"{name}, two workers", times[2], "one", times[1], min_speedup=1.8)
        process_times = time_interleaved(
            {
                "wang": lambda: run_command(
                    *SQLCBIR_COMMAND, "ingest", remove_file(database), corpus.data_directory / "wang"
                )
            },
            3,
        )
        print_comparison(
            "Wang, a whole `sqlcbir ingest` process", process_times["wang"], "the limit", 10, max_time_ratio=1
        )


class _MemoizingExecutor(Executor):
    """An executor that takes no time: it returns the cached result of a task that has run before."""

    def __init__(self):
        self._results = {}

    def submit(self, function, tasks, *arguments):
        key, future = (len(tasks), tasks[0].source), Future()
        if key not in self._results:
            self._results[key] = function(tasks, *arguments)
        future.set_result(self._results[key])
        return future


def report_writer_throughput(corpus: SyntheticCorpus, sizes):
    """Report the throughput of the calling thread, which lists, reads and stores every file and limits the speedup."""
    database, count = corpus.cache_directory / "writer.db", 10_000
    ingest = partial(_ingest, database, *corpus.ensure_directories(count), executor=_MemoizingExecutor())
    ingest()
    print_heading("Ingest with workers that take no time", "files", "images a second")
    print_row(f"{count:,}", f"{count / time_interleaved({'ingest': ingest}, 3)['ingest']:,.0f}")
    remove_file(database)


def _walk_and_stat(directories):
    for root in directories:
        for directory, _, names in os.walk(root):
            for name in names:
                os.stat(os.path.join(directory, name))


def report_edit_scaling(corpus: SyntheticCorpus, sizes):
    """Report how the CPU time of `duplicates(kind="edit")` grows with ten times as many images."""
    large_count = min(max(sizes), 100_000)
    print_heading("`duplicates --kind edit`: CPU time", *COMPARISON_COLUMNS)
    # The first run loads the kernels.
    _, small_seconds, large_seconds = (
        time_call(
            partial(
                _run_on_collection, corpus.ensure_database(count), lambda collection: collection.duplicates(kind="edit")
            ),
            get_cpu_time,
        )
        for count in (1000, max(1000, large_count // 10), large_count)
    )
    print_comparison(f"{large_count:,}", large_seconds, f"{large_count // 10:,}", small_seconds, max_time_ratio=15)


def report_scaling(corpus: SyntheticCorpus, sizes):
    """Report how ingest, `train` and `duplicates` scale, the cost of an unchanged ingest, and the file size."""
    large_count = min(max(sizes), 100_000)
    if large_count < 10_000:
        return
    print_heading(f"From {large_count // 10:,} to {large_count:,} images: wall time", *COMPARISON_COLUMNS)
    database = corpus.cache_directory / "growth.db"
    operations = {
        "ingest": lambda count: _ingest(database, *corpus.ensure_directories(count)),
        "`train`": lambda count: _run_on_collection(database, lambda collection: collection.train()),
        "`duplicates`": lambda count: _run_on_collection(database, lambda collection: collection.duplicates()),
    }
    directories = corpus.ensure_directories(large_count)
    times = {
        (name, count): time_call(lambda operation=operation, count=count: operation(count))
        for count in (1000, large_count // 10, large_count)  # The first run loads the kernels.
        for name, operation in operations.items()
    }
    for name in operations:
        print_comparison(
            f"{name}, {large_count:,}",
            times[name, large_count],
            f"{large_count // 10:,}",
            times[name, large_count // 10],
            max_time_ratio=15,
        )
    rescan_times = time_interleaved(
        {
            "`Collection.ingest`": lambda: _run_on_collection(
                database, lambda collection: collection.ingest(*directories)
            ),
            "a whole process": lambda: run_command(*SQLCBIR_COMMAND, "ingest", database, *directories),
            "walk": lambda: _walk_and_stat(directories),
        },
        5,
    )
    for variant in list(rescan_times)[:2]:
        print_comparison(
            f"{large_count:,} unchanged files, {variant}",
            rescan_times[variant],
            "a walk with `stat`",
            rescan_times["walk"],
            max_time_ratio=3,
        )

    print_heading("File size of Wang", "ingested with", "bytes an image")
    for name, options in {
        "the defaults": {},
        "`--no-lookup`": {"lookup": False},
        "`--no-lookup --no-thumbnails`": {"lookup": False, "thumbnails": False},
    }.items():
        _ingest(database, corpus.data_directory / "wang", **options)
        print_row(name, f"{database.stat().st_size / 1000:,.0f}")
    remove_file(database)
