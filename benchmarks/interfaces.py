"""Times filtered and grouped searches, and the audit, through Python, SQL, Datasette and the command line.

    python -m benchmarks.interfaces DATA [--size 1000 --size 100000]

The searched collections are those of `benchmarks.filters`. A cell gives the first request on a connection that has
loaded the features, and then the median of the later ones. A command is always a first request.
"""

import itertools
import json
import os
import statistics
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import apsw
import click

import sqlcbir
from benchmarks.filters import K, add_videos, build_database, generate_features
from benchmarks.server import TimingClient, run_server
from benchmarks.support.synthetic_corpus import list_real_photos
from benchmarks.support.timing import (
    SQLCBIR_COMMAND,
    format_duration,
    print_heading,
    print_row,
    run_command,
    time_call,
)

SEARCHES = {
    "plain": {},
    "`where`, 13%": {"where": "rating >= 4 AND focal_length_35mm > 70"},
    "`where`, 0.05%": {"where": "lens = 'Lens 7'"},
    "`match`, 40%": {"match": "word1"},
    "`near`, 40%": {"near": "45,10,3000"},
    "groups of 3": {"group_by": "id / 3"},
    "8 groups": {"group_by": "model"},
}
REQUEST_COUNT = 7
AUDITED_SETS = "cars", "objects", "caltech"


def format_request_times(search, options):
    """Time `search(options)` for several stored query images, and format the first time and the later median."""
    first, *later = (time_call(partial(search, options | {"id": 97 * index + 1})) for index in range(REQUEST_COUNT))
    return f"{format_duration(first)}, {format_duration(statistics.median(later))}"


def run_search_command(database_path, options):
    arguments = itertools.chain(*((f"--{name.replace('_', '-')}", value) for name, value in options.items()))
    run_command(*SQLCBIR_COMMAND, "search", database_path, "--id", 1, "-k", K, *arguments)


def report_searches(database_path, searches):
    """Print a row for each of `searches`, with a column for each interface."""
    os.utime(database_path, (0, 0))  # The server caches nothing from a file that was written in the last two seconds.
    with (
        closing(apsw.Connection(str(database_path))) as python_connection,
        closing(apsw.Connection(str(database_path))) as sql_connection,
        run_server(database_path) as gallery_url,
        closing(TimingClient(gallery_url)) as client,
    ):
        collection = sqlcbir.Collection(python_connection)
        sqlcbir.register(sql_connection)
        query = "SELECT path FROM cbir_search(NULL, ?, ?) JOIN cbir_images USING (id)"
        interfaces = [
            lambda options: collection.search(k=K, **options),
            lambda options: sql_connection.execute(query, (K, json.dumps(options))).fetchall(),
            lambda options: client.time_request("search.json", k=K, **options),
            lambda options: client.time_request("search", **options),
        ]
        for search, options in itertools.product(
            interfaces, [{"group_by": "id"}, {"group_by": "0", "where": "id < 9"}]
        ):
            search(options | {"id": 1})  # Loads the features and the kernels.
        for label, options in searches.items():
            cells = [format_request_times(search, options) for search in interfaces]
            print_row(label, *cells, format_duration(time_call(partial(run_search_command, database_path, options))))
        assert not client.error_count, client.response_body


def wait_for_audit_page(client):
    client.time_request("audit")
    while b"cbir-progress" in client.response_body:
        time.sleep(0.05)
        client.time_request("audit")


def report_audit(photo_directory, database_path):
    """Print the time of the first audit of `photo_directory` through each interface."""
    with closing(apsw.Connection(str(database_path))) as connection:
        collection = sqlcbir.Collection(connection)
        image_count = collection.ingest(photo_directory).added
        times = [time_call(collection.audit)]
    with run_server(database_path) as gallery_url, closing(TimingClient(gallery_url)) as client:
        times.append(time_call(partial(wait_for_audit_page, client)))
        assert not client.error_count, client.response_body
    times.append(time_call(partial(run_command, *SQLCBIR_COMMAND, "audit", database_path)))
    print_row(f"{photo_directory.name}, {image_count:,} images", *map(format_duration, times))


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--size", "sizes", type=int, multiple=True, default=[1000, 100_000], help="At least 1,000.")
def main(data, sizes):
    sources = [sqlcbir.features(path) for path in list_real_photos(data)]
    with tempfile.TemporaryDirectory() as directory:
        for size in sizes:
            print_heading(f"The top {K} of {size:,}", "search", "Python", "SQL", "JSON API", "page", "command")
            with closing(build_database(generate_features(sources, size))) as connection:
                connection.execute("VACUUM INTO ?", (photos_path := f"{directory}/photos-{size}.db",))
                add_videos(connection)
                connection.execute("VACUUM INTO ?", (videos_path := f"{directory}/videos-{size}.db",))
            report_searches(photos_path, SEARCHES)
            report_searches(videos_path, {"half are video frames": {}})
        print_heading("The audit", "data set", "Python", "page", "command")
        for name in AUDITED_SETS:
            report_audit(data / name, Path(directory, f"{name}.db"))


if __name__ == "__main__":
    main()
