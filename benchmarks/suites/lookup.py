"""Measures the top-1 accuracy and latency of `lookup` against a SIFT baseline, and its time, memory and storage."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import apsw
import numpy as np
from PIL import Image

import sqlcbir
from benchmarks.support.hard_augmentations import ADDITIONAL_AUGMENTATIONS, TUNING_AUGMENTATIONS, encode_as_jpeg
from benchmarks.support.synthetic_corpus import SyntheticCorpus
from benchmarks.support.timing import (
    COMPARISON_COLUMNS,
    SQLCBIR_COMMAND,
    format_duration,
    measure_peak_memory,
    print_comparison,
    print_heading,
    print_row,
    remove_file,
    run_command,
    time_call,
    time_interleaved,
)

_MAX_IMAGE_COUNT = 100_000  # Larger collections are built from features only, and have no keypoints.


def make_augmented_queries(files, augmentations, data_directory):
    """Map each name in `augmentations` to a quality-70 JPEG of each of `files`. Distractors are in no collection."""
    distractors = [Image.open(path).convert("RGB").reduce(8) for path in sorted(data_directory.glob("camera/*"))]
    photos, random = [Image.open(path).convert("RGB") for path in files], np.random.default_rng(2027)
    return {
        name: [encode_as_jpeg(augment(photo, random, distractors)) for photo in photos]
        for name, augment in augmentations.items()
    }


def _build_databases(corpus: SyntheticCorpus, sizes):
    """Yield the paths of databases that contain the originals of the queries."""
    real_database = corpus.cache_directory / "real.db"
    run_command(
        *SQLCBIR_COMMAND,
        "ingest",
        real_database,
        *(corpus.data_directory / name for name in ("wang", "caltech", "cars", "objects")),
    )
    yield real_database
    if (image_count := min(max(sizes), _MAX_IMAGE_COUNT)) > 2500:
        large_database = corpus.ensure_database(image_count).with_suffix(".with-originals.db")
        if not large_database.exists():
            shutil.copy(corpus.ensure_database(image_count), large_database)
        run_command(*SQLCBIR_COMMAND, "ingest", large_database, *corpus.query_files)
        yield large_database


def _read_image_ids(connection, files):
    directory = Path(connection.filename).parent
    paths = [os.path.relpath(file.resolve(), directory) for file in files]
    return [connection.execute("SELECT id FROM cbir_images WHERE path = ?", (path,)).get for path in paths]


def report_lookup_against_sift(corpus: SyntheticCorpus, sizes):
    """Report the top-1 accuracy per augmentation and the warm query time, for sqlcbir and for the SIFT baseline."""
    from benchmarks.support.sift_baseline import SiftBaseline

    queries = make_augmented_queries(
        corpus.query_files, TUNING_AUGMENTATIONS | ADDITIONAL_AUGMENTATIONS, corpus.data_directory
    )
    tuning_queries = [query for name in TUNING_AUGMENTATIONS for query in queries[name]]
    for database in _build_databases(corpus, sizes):
        with closing(apsw.Connection(str(database))) as connection:
            collection, ids, baseline = (
                sqlcbir.Collection(connection),
                _read_image_ids(connection, corpus.query_files),
                SiftBaseline(connection),
            )
            image_count = collection.info()["images"]

            def find_with_sqlcbir(query, collection=collection):
                return next((match.id for match in collection.lookup(query)), None)

            def measure_accuracy(find_top_match, names, ids=ids):
                return np.mean(
                    [
                        find_top_match(query) == expected_id
                        for name in names
                        for query, expected_id in zip(queries[name], ids, strict=True)
                    ]
                )

            accuracies = {name: measure_accuracy(find_with_sqlcbir, [name]) for name in queries}
            recall = np.mean([accuracies[name] for name in TUNING_AUGMENTATIONS])
            # Probe the fewest cells with which the baseline reaches the same recall, or else its best recall.
            recalls = {}
            for cell_count in 1, 8:
                baseline.set_probe_count(cell_count)
                recalls[cell_count] = measure_accuracy(baseline.find_top_match, TUNING_AUGMENTATIONS)
                if recalls[cell_count] >= recall:
                    break
            baseline.set_probe_count(cell_count := max(recalls, key=recalls.get))
            print_heading(
                f"The original is first, among {image_count:,}", "edit", "sqlcbir", f"SIFT, {cell_count} cells"
            )
            for name in queries:
                print_row(name, f"{accuracies[name]:.3f}", f"{measure_accuracy(baseline.find_top_match, [name]):.3f}")
            print_row("the first eight", f"{recall:.3f}", f"{recalls[cell_count]:.3f}")

            print_heading(f"A warm query among {image_count:,}", *COMPARISON_COLUMNS)
            for probed_cell_count in recalls:
                baseline.set_probe_count(probed_cell_count)
                runs = {
                    find_top_match: lambda find_top_match=find_top_match: list(map(find_top_match, tuning_queries[::8]))
                    for find_top_match in (find_with_sqlcbir, baseline.find_top_match)
                }
                sqlcbir_seconds, baseline_seconds = (
                    elapsed / len(tuning_queries[::8]) for elapsed in time_interleaved(runs, 3).values()
                )
                print_comparison(
                    f"recall {recall:.3f}",
                    sqlcbir_seconds,
                    f"SIFT, {probed_cell_count} cells, recall {recalls[probed_cell_count]:.3f}",
                    baseline_seconds,
                    min_speedup=2,
                )


def report_lookup_costs(corpus: SyntheticCorpus, sizes):
    """Report the time, peak memory and storage of `sqlcbir lookup`, and how keypoint indexing scales."""
    query = corpus.cache_directory / "screenshot.jpg"
    query.write_bytes(
        make_augmented_queries(corpus.query_files[:1], TUNING_AUGMENTATIONS, corpus.data_directory)[
            "in a phone's screenshot"
        ][0]
    )
    print_heading(
        "A whole `sqlcbir lookup` process", "images", "time", "peak memory", "bytes an image that keypoints add"
    )
    for database in _build_databases(corpus, sizes):
        command = *SQLCBIR_COMMAND, "lookup", database, query
        elapsed = time_interleaved({"lookup": lambda command=command: run_command(*command)}, 3)["lookup"]
        with closing(apsw.Connection(str(database))) as connection:
            image_count = connection.execute("SELECT count(*) FROM cbir_images").get
            keypoint_bytes = connection.execute("SELECT sum(pgsize) FROM dbstat WHERE name GLOB 'cbir_keypoints*'").get
        print_row(
            f"{image_count:,}",
            format_duration(elapsed),
            f"{measure_peak_memory(*command) / 1e6:,.0f} MB",
            f"{keypoint_bytes / image_count:,.0f}",
        )

    if (large_count := min(max(sizes), _MAX_IMAGE_COUNT)) >= 10_000:
        print_heading("Indexing from thumbnails", *COMPARISON_COLUMNS)
        small_seconds, large_seconds = (_time_indexing(corpus, count) for count in (large_count // 10, large_count))
        print_comparison(f"{large_count:,}", large_seconds, f"{large_count // 10:,}", small_seconds, max_time_ratio=15)


def _time_indexing(corpus: SyntheticCorpus, count):
    with closing(
        apsw.Connection(shutil.copy(corpus.ensure_database(count), str(corpus.cache_directory / "unindexed.db")))
    ) as connection:
        connection.execute("DELETE FROM cbir_keypoints")
        elapsed = time_call(sqlcbir.Collection(connection).ingest)
    remove_file(corpus.cache_directory / "unindexed.db")
    return elapsed
