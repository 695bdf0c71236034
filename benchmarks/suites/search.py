"""Times the exact top 20 against Faiss and sqlite-vec, each search variant, and the per-row SQL functions."""

import json
import sqlite3
from contextlib import closing, contextmanager
from functools import partial
from unittest.mock import patch

import apsw
import faiss
import numpy as np
import sqlite_vec

import sqlcbir
from benchmarks.support.synthetic_corpus import SyntheticCorpus
from benchmarks.support.timing import (
    COMPARISON_COLUMNS,
    format_duration,
    print_comparison,
    print_heading,
    print_row,
    time_interleaved,
    time_per_query,
)
from sqlcbir.concurrency import CPU_COUNT
from sqlcbir.descriptors.channels.registry import DEFAULT_W
from sqlcbir.descriptors.serialization import blob

K = 20
WEIGHTS = [None, 0, 1, "color=1", "structure=1", "texture=1", "layout=1"]
SEARCH_VARIANTS = {
    "`blend`": {},
    "with `explain`": {"explain": True},
    "any orientation": {"any_orientation": True},
    "a filter that half pass": {"where": "id % 2"},
    "a filter for one folder of 1,000": {"where": "path GLOB 'files/0000/*'"},
    "feedback: 3 liked, 2 disliked": {"id": [1, 2], "unlike_id": [3, 4]},
    "`related`": {"method": "related"},
    "`clusters`": {"method": "clusters"},
    "`centroid`": {"method": "centroid"},
}


def _read_vectors(connection):
    rows = connection.execute("SELECT substr(features, ?, 384) FROM cbir_images", (blob.CHANNELS_SLICE.start + 1,))
    return np.frombuffer(b"".join(vector for (vector,) in rows), np.uint8).reshape(-1, 384)


def _build_faiss_search(vectors):
    """Return a search function on Faiss's flat 8-bit index, its fastest exact one. That supports only L2."""
    index = faiss.IndexScalarQuantizer(384, faiss.ScalarQuantizer.QT_8bit_direct)
    for start in range(0, len(vectors), 100_000):
        index.add(vectors[start : start + 100_000].astype(np.float32))
    return lambda query: index.search(blob.stack_parts([query], blob.CHANNELS_SLICE).astype(np.float32), K)


def _build_vec0_search(vectors):
    """Return a search function on a sqlite-vec table of `vectors`, with the L1 metric."""
    connection = apsw.Connection(":memory:")
    connection.enable_load_extension(True)
    connection.load_extension(sqlite_vec.loadable_path())
    connection.execute("CREATE VIRTUAL TABLE v USING vec0(x int8[384] distance_metric=l1)")
    with connection:
        connection.executemany("INSERT INTO v (x) VALUES (vec_int8(?))", ((row.tobytes(),) for row in vectors ^ 128))
    sql = f"SELECT rowid, distance FROM v WHERE x MATCH vec_int8(?) AND k = {K}"
    return lambda query: connection.execute(
        sql, ((blob.stack_parts([query], blob.CHANNELS_SLICE) ^ 128).tobytes(),)
    ).fetchall()


@contextmanager
def _limit_threads(thread_count):
    """Offer `thread_count` threads to both sqlcbir and Faiss."""
    faiss.omp_set_num_threads(thread_count)
    with patch("os.process_cpu_count", lambda: thread_count):
        yield


def _get_faiss_target(size, thread_count):
    """Return the minimum speedup over Faiss for `size` images and `thread_count` threads, or None if there is none."""
    if size >= 1_000_000:
        return 2.4 if thread_count == 1 else 4
    return 2 if size >= 100_000 and thread_count == 1 else None


def report_thread_scaling(corpus: SyntheticCorpus, sizes):
    """Report the time of an exact top-k search against Faiss, on one thread and on all cores."""
    print_heading(f"The exact top {K}, warm", *COMPARISON_COLUMNS)
    for size in sizes:
        with closing(apsw.Connection(str(corpus.ensure_database(size)))) as connection:
            searches = {
                "sqlcbir": partial(sqlcbir.Collection(connection).search, k=K),
                "Faiss": _build_faiss_search(_read_vectors(connection)),
            }
            expected = _rank_by_cbir_sim(connection, corpus.queries[0], None)
            for thread_count in sorted({1, CPU_COUNT}):
                with _limit_threads(thread_count):
                    assert [(match.id, match.score) for match in searches["sqlcbir"](corpus.queries[0])] == expected
                    times = _time_searches(searches, corpus.queries)
                label, target = f"{size:,} images, threads: {thread_count}", _get_faiss_target(size, thread_count)
                print_comparison(label, times["sqlcbir"], "Faiss", times["Faiss"], min_speedup=target)


@_limit_threads(1)
def report_top_k(corpus: SyntheticCorpus, sizes):
    """Report the time of an exact top-k search for each of `WEIGHTS`, after checking it against `cbir_sim`."""
    for size in sizes:
        print_heading(f"The exact top {K} of {size:,}, warm, on one thread", *COMPARISON_COLUMNS)
        with closing(apsw.Connection(str(corpus.ensure_database(size)))) as connection:
            collection, vectors, is_target_size = (
                sqlcbir.Collection(connection),
                _read_vectors(connection),
                size >= 1_000_000,
            )
            faiss_search, vec0_search = _build_faiss_search(vectors), _build_vec0_search(vectors)
            for weights in WEIGHTS:
                sqlcbir_search = partial(collection.search, k=K, weights=weights)
                assert [(match.id, match.score) for match in sqlcbir_search(corpus.queries[0])] == _rank_by_cbir_sim(
                    connection, corpus.queries[0], weights
                )
                times = _time_searches(
                    {"sqlcbir": sqlcbir_search, "Faiss": faiss_search, "`vec0`": vec0_search}, corpus.queries
                )
                label = "default weights" if weights is None else f"`{weights}`"
                print_comparison(
                    label,
                    times["sqlcbir"],
                    "Faiss",
                    times["Faiss"],
                    min_speedup=_get_faiss_target(size, 1),
                )
                print_comparison("", times["sqlcbir"], "`vec0`", times["`vec0`"], min_speedup=is_target_size and 8)


def _rank_by_cbir_sim(connection, query, weights):
    sql = f"SELECT id, cbir_sim(features, ?, ?) FROM cbir_images ORDER BY 2 DESC, id LIMIT {K}"
    return connection.execute(sql, (query, DEFAULT_W if weights is None else weights)).fetchall()


def _time_searches(searches, queries):
    """Return the mean seconds per query of each of `searches`, interleaved every 15 queries to cancel load changes."""
    batches = [queries[start : start + 15] for start in range(0, len(queries), 15)]
    times = [[time_per_query(search, batch) for search in searches.values()] for batch in batches]
    return dict(zip(searches, np.mean(times, axis=0), strict=True))


def report_search_variants(corpus: SyntheticCorpus, sizes):
    """Report the time of each search variant, from Python and from SQL."""
    for size in sizes:
        print_heading(
            f"Each kind of search at {size:,}, warm", "search", "Python", "`cbir_search`", "over a plain search"
        )
        with closing(apsw.Connection(str(corpus.ensure_database(size)))) as connection:
            collection, queries = sqlcbir.Collection(connection), corpus.queries[::3]
            for name, options in {**SEARCH_VARIANTS, "colours": {"color": "#c00:60,white:20"}}.items():

                def search_in_python(query, options=options, collection=collection):
                    return collection.search(None if "color" in options else query, K, **options)

                def search_in_sql(query, options=options):
                    parameters = None if "color" in options else query, json.dumps(options)
                    return connection.execute(f"SELECT id, score FROM cbir_search(?, {K}, ?)", parameters).fetchall()

                implementations = {
                    "Python": search_in_python,
                    "SQL": search_in_sql,
                    "default": partial(collection.search, k=K),
                }
                python_seconds, sql_seconds, default_seconds = _time_searches(implementations, queries).values()
                print_row(
                    name,
                    format_duration(python_seconds),
                    format_duration(sql_seconds),
                    f"{python_seconds / default_seconds:.1f}×",
                )


def report_neighbors(corpus: SyntheticCorpus, sizes):
    """Report the time of the k-nearest-neighbour graph against `faiss.knn`."""
    size = min(max(sizes), 20_000)
    print_heading(f"Five neighbours of each of {size:,}, on one thread", *COMPARISON_COLUMNS)
    faiss.omp_set_num_threads(1)
    with (
        closing(apsw.Connection(str(corpus.ensure_database(max(sizes))))) as source_connection,
        closing(apsw.Connection("")) as connection,
    ):
        collection = sqlcbir.Collection(connection)
        collection.add(
            source_connection.execute("SELECT path, features FROM cbir_images LIMIT ?", (size,)), thumbnails=False
        )
        vectors = _read_vectors(connection).astype(np.float32)
        implementations = {
            "sqlcbir": lambda: list(collection.neighbors(5, workers=1)),
            "Faiss": lambda: faiss.knn(vectors, vectors, 6),
        }
        times = time_interleaved(implementations, 5)
        print_comparison("`neighbors`", times["sqlcbir"], "`faiss.knn`", times["Faiss"], min_speedup=2)


def report_row_functions(corpus: SyntheticCorpus, sizes):
    """Report the time per row of each SQL function against an empty function, on both drivers."""
    size = min(max(sizes), 100_000)
    print_heading(f"`ORDER BY` a function over {size:,} rows: time a row", *COMPARISON_COLUMNS)
    calls = {
        "cbir_sim": "(features, :query, 0.5)",
        "cbir_cluster_sim": "(features, :query, 0.5)",
        "cbir_centroid_distance": "(features, :query)",
        "cbir_histogram_distance": "(features, :query)",
        "cbir_color_sim": "(features, 'red:30')",
    }
    for driver, connect in ("apsw", apsw.Connection), ("sqlite3", sqlite3.connect):
        with closing(connect(str(corpus.ensure_database(size)))) as connection:
            sqlcbir.register(connection)
            if driver == "apsw":
                connection.create_scalar_function("empty", lambda a, b, c=None: 0.0)
            else:
                connection.create_function("empty", -1, lambda a, b, c=None: 0.0)
            for name, arguments in calls.items():

                def make_ranking_query(function, arguments=arguments):
                    sql = f"SELECT id FROM cbir_images ORDER BY {function}{arguments} DESC LIMIT {K}"
                    return lambda: connection.execute(sql, {"query": corpus.queries[0]}).fetchall()

                times = time_interleaved({"sqlcbir": make_ranking_query(name), "empty": make_ranking_query("empty")}, 7)
                function_seconds, empty_seconds = times["sqlcbir"] / size, times["empty"] / size
                print_comparison(
                    f"`{name}`, {driver}",
                    function_seconds,
                    "an empty function",
                    empty_seconds,
                    max_time_ratio=1.5 if name == "cbir_sim" else None,
                )
