import shutil

import pytest

import sqlcbir
from sqlcbir.errors import DatabaseError, OptionError
from tests.support.synthetic_images import make_shapes_image

COUNT_STALE_CODES_SQL = "SELECT count(*) FROM cbir_images WHERE vq_code IS NOT cbir_vq_code(features)"


@pytest.fixture
def connection(library, connect):
    shutil.rmtree("photos")  # Training needs no image file.
    return connect("photos.db")


def read_codebook_rows(connection):
    return connection.execute("SELECT * FROM cbir_codebook").fetchall()


def test_training_is_deterministic_and_updates_all_codes(connection):
    collection = sqlcbir.Collection(connection)
    assert connection.execute(COUNT_STALE_CODES_SQL).fetchone() == (0,)
    assert collection.train(bins=256, size=5) == {"bins": 256, "size": 5, "images": 40}
    first = read_codebook_rows(connection)
    assert {len(codeword) for _, codeword in first} == {256 * 4}
    assert connection.execute(COUNT_STALE_CODES_SQL).fetchone() == (0,)
    collection.train()
    assert read_codebook_rows(connection) == first


def test_doubled_collection_retrains_with_stored_shape(connection):
    collection = sqlcbir.Collection(connection)
    collection.train(bins=512, size=6)
    before = read_codebook_rows(connection)
    collection.add((f"a{seed}", make_shapes_image(seed)) for seed in range(39))
    assert read_codebook_rows(connection) == before
    assert connection.execute(COUNT_STALE_CODES_SQL).fetchone() == (0,)
    collection.add([("the 80th", make_shapes_image(80))])
    assert read_codebook_rows(connection) != before
    assert (collection.info()["codebook_size"], collection.info()["codebook_bins"]) == (6, 512)
    assert connection.execute(COUNT_STALE_CODES_SQL).fetchone() == (0,)


def test_failed_training_keeps_previous_codebook_and_codes(connection):
    collection, before = sqlcbir.Collection(connection), read_codebook_rows(connection)
    connection.execute(
        "CREATE TRIGGER fail AFTER UPDATE ON cbir_images WHEN new.id > 20 BEGIN SELECT raise(ABORT, 'no'); END"
    )
    with pytest.raises(DatabaseError):
        collection.train(size=3)
    assert read_codebook_rows(connection) == before
    assert connection.execute(COUNT_STALE_CODES_SQL).fetchone() == (0,)


@pytest.mark.parametrize("shape", [{"bins": 100}, {"size": 0}, {"size": 10**6}])
def test_invalid_codebook_shape_is_rejected(connection, shape):
    with pytest.raises(OptionError):
        sqlcbir.Collection(connection).train(**shape)
