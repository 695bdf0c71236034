"""Times searches with metadata filters and groupings against a plain search, and prints Markdown.

    python -m benchmarks.filters DATA [--size 100000] [--database DB]

The features are those of DATA's photos, each perturbed by the difference of two others. --database takes them from a
database instead, such as one that `benchmarks.speed` generated. The metadata is random.
"""

import itertools
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import apsw
import click
import numpy as np

import sqlcbir
from benchmarks.support.synthetic_corpus import list_real_photos
from benchmarks.support.timing import format_duration, print_heading, print_row, time_call
from sqlcbir.descriptors.serialization import blob
from sqlcbir.store.database import Database
from sqlcbir.store.writer import write_session

K = 20
MAX_TIME_RATIO = 3
# The share of the images that passes is in parentheses.
FILTERS = {
    "`rating >= 1` (50%)": {"where": "rating >= 1"},
    "`rating >= 4 AND focal_length_35mm > 70` (13%)": {"where": "rating >= 4 AND focal_length_35mm > 70"},
    "`iso = 800` (2%)": {"where": "iso = 800"},
    "`lens = 'Lens 7'` (0.05%)": {"where": "lens = 'Lens 7'"},
    "`match`, a common word (40%)": {"match": "word1"},
    "`match`, a rare word (0.1%)": {"match": "word30"},
    "`near`, 3,000 km (40%)": {"near": "45,10,3000"},
    "`near`, 5 km (0.5%)": {"near": "45,10,5"},
    "`where`, `match` and `near`": {"where": "rating >= 4", "match": "word1", "near": "45,10,3000"},
}
GROUPINGS = {
    "groups of 3": {"group_by": "id / 3"},
    "groups of 1,000": {"group_by": "id / 1000"},
    "5 groups, interleaved": {"group_by": "id % 5"},
    "5 groups, by id range": {"group_by": "id * 5 / (SELECT max(id) + 1 FROM cbir_images)"},
    "`rating`, with NULL": {"group_by": "rating"},
    "one group and 3 single images": {"group_by": "min(id, 4)"},
    "`model`, with `rating >= 4`": {"group_by": "model", "where": "rating >= 4"},
}


def generate_features(sources, size):
    """Yield `size` perturbed copies of the features blobs `sources`, with the copies of each source in a row."""
    channels, random = blob.stack_parts(sources, blob.CHANNELS_SLICE).astype(np.int16), np.random.default_rng(0)
    for index, (first, second) in enumerate(random.integers(len(sources), size=(size, 2))):
        source_index = index * len(sources) // size
        perturbed = (channels[source_index] + (channels[first] - channels[second]) // 3).clip(0, 255)
        yield blob.replace_channels(sources[source_index], perturbed.astype(np.uint8).tobytes())


def build_database(features):
    """Return a connection to an in-memory database with the blobs `features`, and random metadata."""
    connection, random = apsw.Connection(":memory:"), np.random.default_rng(0)
    ids = sqlcbir.Collection(connection).add(enumerate(features), thumbnails=False, lookup=False)
    places = np.vstack([[45, 10], random.normal((45, 10), (18, 45), (149, 2)).clip((-80, -170), (80, 170))])

    def make_row(image_id):
        position = (places[random.integers(150)] + random.normal(0, 0.01, 2)).tolist()
        return (
            *(image_id, int(random.integers(1, 6)) if random.random() < 0.5 else None, int(random.integers(10, 190))),
            *(100 * int(random.integers(1, 51)), f"Model {random.integers(8)}", f"Lens {random.integers(2000)}"),
            *(f"word{random.zipf(1.5)}", *(position if random.random() < 0.8 else (None, None))),
        )

    columns = "image_id, rating, focal_length_35mm, iso, model, lens, caption, latitude, longitude"
    with write_session(database := Database(connection)), database.transaction():
        connection.executemany(f"REPLACE INTO cbir_metadata ({columns}) VALUES (?{', ?' * 8})", map(make_row, ids))
    return connection


def add_videos(connection):
    """Make half of the images the frames of videos, with 50 frames each."""
    connection.execute(
        "INSERT INTO cbir_videos (id, path) SELECT id, id FROM cbir_images WHERE id % 100 = 1;"
        "INSERT INTO cbir_frames SELECT id, id / 100 * 100 + 1, id FROM cbir_images WHERE (id - 1) % 100 < 50"
    )


def report_search(label, search, plain_search, queries, clock):
    """Print the time of the first `search`, and the mean of the later ones. Each alternates with `plain_search`."""
    (first_seconds, _), *later_times = (
        [time_call(partial(function, query), clock) for function in (search, plain_search)] for query in queries
    )
    seconds, plain_seconds = np.mean(later_times, axis=0)
    outcome = "met" if seconds <= MAX_TIME_RATIO * plain_seconds else "**missed**"
    durations = map(format_duration, (first_seconds, seconds, plain_seconds))
    print_row(label, *durations, f"{seconds / plain_seconds:.2f}×", f"at most {MAX_TIME_RATIO}×, {outcome}")


def report_searches(connection, queries, clock):
    """Report the time of each of `FILTERS` and `GROUPINGS`, and of the default grouping of videos."""
    search = partial(sqlcbir.Collection(connection).search, k=K)
    report = partial(report_search, plain_search=search, queries=queries, clock=clock)
    for options in {}, {"where": "id < 9"}, {"group_by": "0"}:  # Load the features and the kernels.
        search(queries[0], **options)
    for label, options in (FILTERS | GROUPINGS).items():
        report(label, partial(search, **options))
    radii = itertools.count(30, 30)
    report("`near`, a new circle each time", lambda query: search(query, near=(45, 10, next(radii))))
    with closing(apsw.Connection(":memory:")) as video_connection:
        video_connection.deserialize("main", connection.serialize("main"))
        add_videos(video_connection)
        search_videos = partial(sqlcbir.Collection(video_connection).search, k=K)
        search_videos(queries[0], group_by="id")
        report("half of the images in videos of 50 frames", search_videos)


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--size", default=100_000, help="The number of images.")
@click.option("--database", type=click.Path(exists=True, dir_okay=False), help="Take the features from this database.")
@click.option("--cpu-time", is_flag=True, help="Measure CPU time, for a busy machine.")
def main(data, size, database, cpu_time):
    photos = list_real_photos(data)[:size]
    queries = [sqlcbir.features(path) for path in photos[::20]]
    if database:
        rows = apsw.Connection(database).execute("SELECT features FROM cbir_images LIMIT ?", (size,))
        features = [features for (features,) in rows]
    else:
        sources = [sqlcbir.features(path) for index, path in enumerate(photos) if index % 20]
        features = list(generate_features(sources, size))
    print_heading(f"The top {K} of {len(features):,}", "search", "first", "later", "plain", "later / plain", "target")
    with closing(build_database(features)) as connection:
        report_searches(connection, queries, time.process_time if cpu_time else time.perf_counter)


if __name__ == "__main__":
    main()
