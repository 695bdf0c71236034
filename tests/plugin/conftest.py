import asyncio
import html
import re
import shutil
import sqlite3
from contextlib import ExitStack, closing
from functools import partial

import numpy as np
import pytest
from datasette import __version__
from datasette.app import Datasette
from jinja2 import FileSystemBytecodeCache
from PIL import Image, ImageOps

import sqlcbir
from sqlcbir.store.database import Database
from sqlcbir.store.metadata_index import update_index
from tests.support.review_library import backdate_database
from tests.support.synthetic_images import encode_to_bytes

DIRECTORY_COLORS = {"red": (200, 40, 40), "green": (40, 160, 60), "blue/deep": (30, 60, 190)}
SPECIAL_CHARACTER_NAME = 'Élan <img src=x onerror="alert(1)"> 100% [a].jpg'


def make_noise_image(seed, color):
    """Return a 300 x 200 image of smooth noise around the RGB `color`. `seed` determines the pattern."""
    noise = np.random.default_rng(seed).normal(color, 45, (4 + seed % 7, 6 + seed % 5, 3))
    return Image.fromarray(noise.clip(0, 255).astype(np.uint8)).resize((300, 200), Image.Resampling.BICUBIC)


@pytest.fixture(scope="session")
def query_jpeg():
    """A reddish JPEG that is not in the collection."""
    return encode_to_bytes(make_noise_image(99, DIRECTORY_COLORS["red"]), "JPEG")


@pytest.fixture(scope="session")
def database_template(tmp_path_factory):
    """The path of a database of 26 images whose files are deleted.

    Each of three directories has eight, taken in 2020 to 2027. The others are a mirrored copy of red/0.jpg and
    an image with special characters in its name.
    """
    root_directory = tmp_path_factory.mktemp("private-home")
    image_directory = root_directory / "secret-place"
    for index, (directory, color) in enumerate(DIRECTORY_COLORS.items()):
        (image_directory / directory).mkdir(parents=True)
        for number in range(8):
            exif = Image.Exif()
            exif[0x8769] = {0x9003: f"202{number}:06:15 12:00:00"}
            exif[0x8825] = {1: "N", 2: (51.0, 30.0, 0.0)}
            make_noise_image(10 * index + number, color).save(
                image_directory / directory / f"{number}.jpg", exif=exif, quality=92
            )
    ImageOps.mirror(make_noise_image(0, DIRECTORY_COLORS["red"])).resize((240, 160)).save(
        image_directory / "copy.jpg", quality=92
    )
    path = root_directory / "data" / "photos.db"
    path.parent.mkdir()
    with closing(sqlite3.connect(path)) as connection:
        collection = sqlcbir.Collection(connection)
        collection.ingest(image_directory, workers=1)
        collection.add([(f"../secret-place/{SPECIAL_CHARACTER_NAME}", make_noise_image(50, (128, 128, 128)))])
        connection.commit()
    shutil.rmtree(image_directory)  # Like a server that has the database but not the files.
    backdate_database(path.parent)
    return path


@pytest.fixture(scope="session")
def library_template(database_template):
    """The directory that `database` copies. A module overrides this fixture to get another photos.db, with files."""
    return database_template.parent


@pytest.fixture
def database(library_template, tmp_path):
    return shutil.copytree(library_template, tmp_path, dirs_exist_ok=True) / "photos.db"


@pytest.fixture
def connection(database):
    with closing(sqlite3.connect(database, isolation_level=None)) as connection:
        yield connection


@pytest.fixture(scope="session")
def ids_by_path(database_template):
    """The image ids, keyed by display path."""
    with closing(sqlite3.connect(database_template)) as connection:
        rows = connection.execute("SELECT path, id FROM cbir_images")
        return {path.removeprefix("../secret-place/"): image_id for path, image_id in rows}


class DatasetteSite:
    """An in-process Datasette with a synchronous client."""

    def __init__(self, runner, datasette):
        self.run, self.datasette = runner.run, datasette
        self.run(datasette.invoke_startup())

    def request(self, method, path, actor=None, headers=(), **options):
        """Send a request as `actor`, following redirects and job polling.

        A `path` without a leading "/" is relative to /-/cbir/photos/.
        """
        headers = dict(headers)
        if actor:
            headers["cookie"] = "ds_actor=" + self.datasette.sign({"a": {"id": actor}}, "actor")
        path = path if path.startswith("/") else f"/-/cbir/photos/{path}"
        response = self.run(self.datasette.client.request(method, path, headers=headers, **options))
        if poll_match := re.search(r'data-poll-url="([^"]+)"', response.text):  # A review job is running.
            return self.get(html.unescape(poll_match[1]), actor)
        # Datasette 1.0 redirects custom SQL, and the client would drop the cookie on the redirect.
        return self.get(response.headers["location"], actor) if response.is_redirect else response

    def get(self, path="", actor=None, **params):
        return self.request("GET", path, actor, params=params or None)

    def post(self, path, content, actor=None, **params):
        return self.request("POST", path, actor, content=content, params=params or None)


@pytest.fixture(scope="session")
def template_cache(tmp_path_factory):
    """A cache of compiled Jinja templates. Each Datasette instance would otherwise compile them again."""
    return FileSystemBytecodeCache(tmp_path_factory.mktemp("templates"))


@pytest.fixture
def open_site(database, template_cache):
    """A factory of `DatasetteSite` objects. It passes `metadata` to Datasette 1.0 as `config`."""
    with asyncio.Runner() as runner, ExitStack() as stack:

        def open_site(*other_databases, immutable=False, **options):
            if "metadata" in options and __version__ >= "1":
                options["config"] = options.pop("metadata")
            # A query may have to compile kernels first, which exceeds Datasette's default time limit.
            options["settings"] = {"sql_time_limit_ms": 600_000} | options.get("settings", {})
            database_paths = [str(path) for path in (database, *other_databases)]
            datasette = (
                Datasette(immutables=database_paths, **options) if immutable else Datasette(database_paths, **options)
            )
            environment = datasette.get_jinja_environment() if __version__ >= "1" else datasette.jinja_env
            environment.bytecode_cache = template_cache
            stack.callback(lambda: datasette.executor and datasette.executor.shutdown())
            return DatasetteSite(runner, datasette)

        yield open_site


@pytest.fixture
def site(open_site):
    return open_site()


@pytest.fixture
def photo_metadata(connection):
    """Replace the metadata: images 1 to 6 get some. Every private value contains "zq" or the digits 7654."""
    connection.executescript(
        """
        DELETE FROM cbir_metadata;
        INSERT INTO cbir_metadata (image_id, make, model, rating, caption, latitude, longitude, city, state, country)
        VALUES (1, 'NIKON CORPORATION', 'NIKON D70', 5, 'Café <b>terrace</b>', 43.7654, 11.7654,
                'Zqcity', 'Zqstate', 'Zqland'),
               (2, 'NIKON CORPORATION', 'NIKON D70', 3, NULL, 42.7654, 11.7654, 'Zqtown', 'Zqtown', 'Zqland'),
               (3, 'Apple', 'iPhone "<i>"', 4, NULL, NULL, NULL, NULL, NULL, 'Zqisle'),
               (4, 'Apple', 'iPhone "<i>"', -1, NULL, NULL, NULL, NULL, NULL, NULL),
               (5, NULL, NULL, 5, 'A cafe', NULL, NULL, NULL, NULL, NULL);
        UPDATE cbir_metadata SET altitude = 7654, focal_length = 50, f_number = 2.8, exposure_time = 0.004, iso = 200
        WHERE image_id = 1;
        INSERT INTO cbir_keywords (image_id, kind, keyword, is_private)
        VALUES (1, 'keyword', 'beach', 0), (6, 'keyword', 'beach', 0), (1, 'person', 'Zqgrandma', 1),
               (1, 'keyword', 'Zqcity', 1);
        """
    )
    update_index(Database(connection))


@pytest.fixture
def open_owner_site(open_site):
    """Like `open_site`, with the `location` setting."""
    return partial(open_site, metadata={"plugins": {"sqlcbir": {"location": True}}})
