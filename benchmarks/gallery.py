"""Measures the latency of the gallery and of a search page with metadata filters, beside the same pages without them.

python -m benchmarks.gallery [IMAGE_COUNT]
"""

import json
import os
import random
import sqlite3
import statistics
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from PIL import Image

import sqlcbir
from benchmarks.server import TimingClient, run_server
from sqlcbir.store.database import Database
from sqlcbir.store.metadata_index import update_index

REQUEST_COUNT = 7
FILTERS = {
    "none": {},
    "match": {"match": "word1"},
    "camera": {"camera": "Camera 1"},
    "rating": {"rating": 4},
    "place": {"place": "Country 1"},
    "all": {"match": "word1", "camera": "Camera 1", "rating": 4, "place": "Country 1"},
}


def create_database(path, image_count):
    """Create `image_count` copies of one image, with random metadata: 20 cameras, 2,000 cities and 10 words."""
    generator = random.Random(0)
    with closing(sqlite3.connect(path)) as connection:
        sqlcbir.Collection(connection).add([("first.jpg", Image.effect_noise((64, 64), 50))])
        ids = range(2, image_count + 1)
        connection.executemany(
            "INSERT INTO cbir_images (id, path, features) SELECT ?, ?, features FROM cbir_images WHERE id = 1",
            [(image_id, f"{image_id // 1000}/{image_id}.jpg") for image_id in ids],
        )
        connection.executemany(
            "INSERT INTO cbir_metadata (image_id, model, rating, caption, city, state, country) VALUES "
            "(?, 'Camera ' || ?, ?, 'word' || ?, 'City ' || ?, 'State ' || ?, 'Country ' || ?)",
            [(image_id, *map(generator.randrange, (20, 6, 10, 2000, 100, 10))) for image_id in ids],
        )
        update_index(Database(connection))
        connection.commit()
    os.utime(path, (0, 0))  # The server caches nothing from a file that was written in the last two seconds.


def measure_page_latency(image_count):
    """Return the first gallery request's milliseconds, and the median of each page under each of `FILTERS`."""
    with tempfile.TemporaryDirectory() as directory:
        create_database(path := Path(directory, "photos.db"), image_count)
        with run_server(path) as gallery_url, closing(TimingClient(gallery_url)) as client:

            def measure_median(page, arguments):
                return round(statistics.median(client.time_request(page, **arguments) for _ in range(REQUEST_COUNT)), 1)

            return {
                "images": image_count,
                "first_gallery_ms": round(client.time_request(""), 1),
                "gallery_ms": {name: measure_median("", filters) for name, filters in FILTERS.items()},
                "search_ms": {name: measure_median("search", filters | {"id": 1}) for name, filters in FILTERS.items()},
                "errors": client.error_count,
            }


if __name__ == "__main__":
    print(json.dumps(measure_page_latency(int(sys.argv[1]) if sys.argv[1:] else 100_000), indent=2))
