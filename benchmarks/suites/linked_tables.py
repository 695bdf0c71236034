"""Times a linked table against the same images as files, and against its Datasette page without images."""

import asyncio
import shutil
import sqlite3
from contextlib import closing

import apsw
from datasette.app import Datasette

import sqlcbir
from benchmarks.support.synthetic_corpus import SyntheticCorpus
from benchmarks.support.timing import (
    COMPARISON_COLUMNS,
    SQLCBIR_COMMAND,
    measure_peak_memory,
    print_comparison,
    print_heading,
    print_row,
    remove_file,
    time_call,
    time_interleaved,
    time_per_query,
)

_TABLE_FLAGS = "--table", "objects", "--column", "photo", "--title", "name"


def _create_objects_table(path, directories):
    """Create the table `objects` in the database `path`, with a blob for each file in `directories`."""
    files = (file for directory in directories for file in sorted(directory.iterdir()))
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("CREATE TABLE objects (id INTEGER PRIMARY KEY, name TEXT, century INTEGER, photo BLOB)")
        records = ((f"Object {index}", 11 + index % 10, file.read_bytes()) for index, file in enumerate(files))
        connection.executemany("INSERT INTO objects (name, century, photo) VALUES (?, ?, ?)", records)
    return path


def _time_ingest(path, *directories, **options):
    with closing(apsw.Connection(str(path))) as connection:
        return time_call(lambda: sqlcbir.Collection(connection).ingest(*directories, **options))


def report_table_costs(corpus: SyntheticCorpus, sizes):
    """Report the cost of ingesting, displaying and searching a table of blobs."""
    print_heading("A table of blobs", *COMPARISON_COLUMNS)
    path, peaks = corpus.cache_directory / "table.db", {}
    for count in 2000, 10_000:
        peaks[count] = measure_peak_memory(
            *SQLCBIR_COMMAND,
            "ingest",
            _create_objects_table(remove_file(path), corpus.ensure_directories(count)),
            *_TABLE_FLAGS,
        )
    files_seconds = _time_ingest(remove_file(path), *corpus.ensure_directories(10_000))
    blobs_seconds = _time_ingest(
        _create_objects_table(remove_file(path), corpus.ensure_directories(10_000)),
        table="objects",
        column="photo",
        title="name",
    )
    print_comparison("ingest of 10,000", blobs_seconds, "as files", files_seconds, max_time_ratio=1.2)
    print_comparison("a second run", _time_ingest(path), "the first", blobs_seconds, max_time_ratio=0.05)
    print_row("its peak memory", f"{peaks[10_000] / 1e6:.0f} MB", f"at 2,000: {peaks[2000] / 1e6:.0f} MB", "", "")
    asyncio.run(_report_table_page(path))
    _report_table_search(corpus, min(max(sizes), 100_000), remove_file(path))
    remove_file(path)


async def _report_table_page(path):
    """Report the time of the table page in `path`. The baseline is a copy of the table that is not ingested."""
    baseline_path = path.with_name("plain.db")
    with closing(sqlite3.connect(remove_file(baseline_path))) as connection:
        connection.execute("ATTACH ? AS ingested", (str(path),))
        connection.execute(
            connection.execute("SELECT sql FROM ingested.sqlite_schema WHERE name = 'objects'").fetchone()[0]
        )
        connection.execute("INSERT INTO main.objects SELECT * FROM ingested.objects")
        connection.commit()
    client, loop = Datasette([str(path), str(baseline_path)]).client, asyncio.get_running_loop()

    def make_page_request(name):
        return lambda: (
            asyncio.run_coroutine_threadsafe(client.get(f"/{name}/objects"), loop).result().raise_for_status()
        )

    times = await asyncio.to_thread(
        time_interleaved, {name: make_page_request(name) for name in ("table", "plain")}, 21
    )
    print_comparison("a page of 100 records", times["table"], "without pictures", times["plain"], max_time_ratio=2)
    remove_file(baseline_path)


def _report_table_search(corpus: SyntheticCorpus, size, path):
    """Report the time of filtered table searches. Stored images are reused under the rows' keys, to avoid decoding."""
    shutil.copy(corpus.ensure_database(size), path)
    with closing(apsw.Connection(str(_create_objects_table(path, corpus.ensure_directories(size))))) as connection:
        connection.execute("UPDATE cbir_images SET path = id, mtime_ns = NULL")
        collection = sqlcbir.Collection(connection)
        collection.ingest(table="objects", column="photo", title="name")
        with closing(apsw.Connection(str(corpus.ensure_database(size)))) as baseline_connection:
            baseline_collection = sqlcbir.Collection(baseline_connection)
            for where in "century = 18", "century > 15", "name GLOB 'Object 12*'":
                table_seconds = time_per_query(
                    lambda query, where=where: collection.search(query, 20, table="objects", where=where),
                    corpus.queries,
                )
                baseline_seconds = time_per_query(lambda query: baseline_collection.search(query, 20), corpus.queries)
                print_comparison(
                    f"`{where}` at {size:,}", table_seconds, "a plain search", baseline_seconds, max_time_ratio=3
                )
