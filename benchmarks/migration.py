"""Times the migration from each older format, on a database that repeats the rows of `tests/data/format-N.db`.

python -m benchmarks.migration [--size 100000] [--backfill]
"""

import os
import shutil
from contextlib import closing
from functools import partial
from pathlib import Path

import apsw
import click

import sqlcbir
from benchmarks.support.timing import format_duration, print_heading, print_row, remove_file, time_call
from sqlcbir.store.chunks import pack_chunks
from sqlcbir.store.database import Database
from sqlcbir.store.schema import FORMAT_VERSION, ensure_collection
from sqlcbir.store.writer import update_derived_data

_DATA_DIRECTORY = Path(__file__).parents[1] / "tests/data"
# Pairs each new id with the file's row that it repeats.
_CREATE_COPIES = """
CREATE TEMP TABLE copies AS
WITH RECURSIVE
    sources AS (SELECT row_number() OVER () - 1 AS number, id FROM cbir_images WHERE mtime_ns IS NOT NULL),
    numbers (number) AS (SELECT count(*) FROM cbir_images UNION ALL SELECT number + 1 FROM numbers WHERE number + 1 < ?)
SELECT numbers.number + (SELECT max(id) FROM cbir_images) AS copy_id, sources.id AS source_id
FROM numbers JOIN sources ON sources.number = numbers.number % (SELECT count(*) FROM sources) ORDER BY 1
"""
_COLUMN_OVERRIDES = {
    "id": "copy_id",
    "image_id": "copy_id",
    "path": "printf('images/%04d/IMG_%d.jpg', copy_id / 1000, copy_id)",
    "hash": "randomblob(16)",
}


def ensure_database(version, image_count, cache_directory):
    """Return the path of a database of format `version` with `image_count` images, generating it if it is missing."""
    path = cache_directory / f"format-{version}-{image_count}.db"
    if path.exists():
        return path
    partial_path = Path(shutil.copy(_DATA_DIRECTORY / f"format-{version}.db", path.with_suffix(".part")))
    with closing(apsw.Connection(str(partial_path))) as connection:
        connection.execute("PRAGMA journal_mode = OFF; PRAGMA page_size = 16384; VACUUM")
        connection.execute(_CREATE_COPIES, (image_count,))
        for table in (f"cbir_{name}" for name in ("images", "clusters", "centroids", "thumbnails", "keypoints")):
            if columns := [name for (name,) in connection.execute("SELECT name FROM pragma_table_info(?)", (table,))]:
                values = ", ".join(_COLUMN_OVERRIDES.get(column, column) for column in columns)
                connection.execute(
                    f"INSERT INTO {table} SELECT {values} FROM copies CROSS JOIN {table} ON {columns[0]} = source_id"
                )
        # The codebook counts as trained on all rows, and an ingest loads no model.
        connection.execute("UPDATE cbir_meta SET value = ? WHERE key = 'codebook_images'", (image_count,))
        connection.execute("DELETE FROM cbir_meta WHERE key IN ('subject', 'text')")
        pack_chunks(Database(connection))
    return partial_path.rename(path)


@click.command(help=__doc__)
@click.option("--size", type=click.IntRange(100), default=10_000, help="The number of images.")
@click.option("--backfill", is_flag=True, help="Also time the first ingest, which decodes every thumbnail.")
@click.option("--cache", type=Path, default=Path(__file__).parent / "cache", help="The directory for the databases.")
def main(size, backfill, cache):
    cache.mkdir(parents=True, exist_ok=True)
    paths = {version: ensure_database(version, size, cache) for version in range(1, FORMAT_VERSION)}
    print_heading(f"Migrating {size:,} images", "format", "step", "time", "size afterwards")
    for version, path in paths.items():
        copy_path = Path(shutil.copy(path, cache / "scratch.db"))
        with copy_path.open("r+b") as file:
            os.fsync(file.fileno())  # Otherwise the first commit would wait for the whole copy.
        with closing(apsw.Connection(str(copy_path))) as connection:
            database = Database(connection)
            steps = {
                "the migration's transaction": partial(ensure_collection, database),
                "the rest of the first write, which indexes the paths": partial(update_derived_data, database),
            }
            if backfill:
                steps["the first `ingest`"] = sqlcbir.Collection(connection).ingest
            for name, step in steps.items():
                print_row(version, name, format_duration(time_call(step)), f"{copy_path.stat().st_size / 1e6:,.0f} MB")
        remove_file(copy_path)


if __name__ == "__main__":
    main()
