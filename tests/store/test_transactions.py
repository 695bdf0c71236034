"""Every writing method obeys the commit and the rollback of the caller's transaction."""

import gc
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy
from sqlalchemy.orm import Session, scoped_session, sessionmaker

import sqlcbir
from tests.support.synthetic_images import encode_to_bytes, make_shapes_image

WRITES = {
    "add": lambda collection: collection.add({"new": make_shapes_image(9)}),
    "remove": lambda collection: collection.remove(id=1),
    "ingest": lambda collection: collection.ingest("renamed", workers=1),
    "ingest_table": lambda collection: collection.ingest(table="objects", column="photo", workers=1),
    "set_vectors": lambda collection: collection.set_vectors("other", [1], [[1, 2]]),
    "drop_vectors": lambda collection: collection.drop_vectors("clip"),
    "train": lambda collection: collection.train(bins=512),
}


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("transactions")
    (directory / "images").mkdir()
    for seed in range(3):
        make_shapes_image(seed).save(directory / "images" / f"{seed}.png")
    with closing(sqlite3.connect(directory / "photos.db", isolation_level=None)) as connection:
        collection = sqlcbir.Collection(connection)
        collection.ingest(directory / "images", workers=1)
        collection.set_vectors("clip", [1], [[1, 2]])
        connection.execute("CREATE TABLE objects (id INTEGER PRIMARY KEY, photo BLOB)")
        connection.execute("INSERT INTO objects VALUES (1, ?)", (Path(directory, "images/0.png").read_bytes(),))
    (directory / "images").rename(directory / "renamed")
    return directory


@pytest.fixture(autouse=True)
def working_directory(template_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template_directory, tmp_path / "library"))


def dump_database():
    with closing(sqlite3.connect("photos.db")) as connection:
        return list(connection.iterdump())


def create_engine(**options):
    """`NullPool` closes the driver's connection at each release, so the use of a released connection fails."""
    return sqlalchemy.create_engine("sqlite:///photos.db", poolclass=sqlalchemy.NullPool, **options)


def open_autobegun_connection():
    connection = create_engine().connect()
    connection.exec_driver_sql("SELECT 1")
    return connection


def open_session_with_explicit_begin():
    """SQLAlchemy's documented recipe for transactional DDL and savepoints."""
    engine = create_engine(connect_args={"isolation_level": None})
    sqlalchemy.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    return Session(engine)


OWNERS = {
    "session": lambda: Session(create_engine()),
    "session, autocommit=False": lambda: Session(create_engine(connect_args={"autocommit": False})),
    "connection, autocommit=False": lambda: create_engine(connect_args={"autocommit": False}).connect(),
    "sqlite3, autocommit=False": lambda: sqlite3.connect("photos.db", autocommit=False),
}
OTHER_OWNERS = {
    "scoped session": lambda: scoped_session(sessionmaker(create_engine())),
    "explicit BEGIN": open_session_with_explicit_begin,
}


@pytest.mark.parametrize(
    ("owner_name", "write_name"),
    [(owner, write) for owner in OWNERS for write in WRITES] + [(owner, "remove") for owner in OTHER_OWNERS],
)
def test_write_is_undone_by_rollback_and_stored_by_commit(owner_name, write_name):
    before = dump_database()
    with closing((OWNERS | OTHER_OWNERS)[owner_name]()) as owner:
        collection = sqlcbir.Collection(owner)
        WRITES[write_name](collection)
        owner.rollback()
        assert dump_database() == before
        WRITES[write_name](collection)
        assert dump_database() == before
        owner.commit()
    assert dump_database() != before


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_engine_begin_rolls_back_on_exception_and_commits_otherwise(write):
    before, engine = dump_database(), create_engine()

    def write_and_fail():
        with engine.begin() as connection:
            write(sqlcbir.Collection(connection))
            raise KeyError

    with pytest.raises(KeyError):
        write_and_fail()
    assert dump_database() == before
    with engine.begin() as connection:
        write(sqlcbir.Collection(connection))
    assert dump_database() != before


@pytest.mark.parametrize(
    "open_owner",
    [
        lambda: create_engine().connect(),
        lambda: create_engine().raw_connection(),
        lambda: Session(create_engine(isolation_level="AUTOCOMMIT")),
        lambda: Session(create_engine(connect_args={"autocommit": True})),
    ],
    ids=["connection", "raw connection", "AUTOCOMMIT", "autocommit=True"],
)
def test_write_outside_transaction_is_committed_immediately(open_owner):
    before = dump_database()
    with closing(open_owner()) as owner:
        WRITES["add"](sqlcbir.Collection(owner))
        assert dump_database() != before


@pytest.mark.parametrize("open_owner", [OWNERS["session"], open_autobegun_connection])
@pytest.mark.parametrize(("ending", "warning_count"), [("commit", 0), ("close", 1), ("garbage collection", 1)])
def test_uncommitted_writes_log_warning(open_owner, ending, warning_count, caplog, request):
    gc.freeze()  # `gc.collect` then scans only this test's objects.
    request.addfinalizer(gc.unfreeze)
    owner = open_owner()
    WRITES["add"](sqlcbir.Collection(owner, register=False))
    if ending == "commit":
        owner.commit()
    if ending != "garbage collection":
        owner.close()
    del owner
    gc.collect()
    assert caplog.text.count("call commit()") == warning_count


def test_nested_rollback_keeps_outer_writes():
    with Session(create_engine()) as session:
        collection = sqlcbir.Collection(session)
        collection.remove(id=1)
        savepoint = session.begin_nested()
        collection.remove(id=2)
        savepoint.rollback()
        session.commit()
        assert sorted(match.id for match in collection.search(color="red")) == [2, 3]


def test_sql_functions_are_registered_after_session_reconnects():
    with Session(create_engine()) as session:
        collection = sqlcbir.Collection(session)
        session.commit()
        assert (
            len(collection.search(encode_to_bytes(make_shapes_image(0)), where="cbir_sim(features, features) = 1")) == 3
        )
