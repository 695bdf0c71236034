"""No sequence of edits, choices and trash operations, interrupted at any point, loses a picture or a metadata item."""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from unittest import mock

import apsw
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

import sqlcbir
from sqlcbir.dedup.grouping import partitioning
from sqlcbir.dedup.retention import decisions
from sqlcbir.errors import DatabaseError
from sqlcbir.matching.verification import compare_files
from sqlcbir.store.database import Database
from sqlcbir.store.trash import write_choices
from tests.support.synthetic_images import encode_to_bytes, make_textured_image

EXECUTOR = ThreadPoolExecutor(1)
ITEMS_BY_CONTENT = {}
PATHS = [f"{directory}/{name}.jpg" for directory in ("a", "b", "backup") for name in "xy"]
paths = st.sampled_from(PATHS)
versions = st.tuples(st.integers(1, 2), st.booleans(), st.sampled_from(["", "", "a comment"]))
kill_steps = st.none() | st.integers(0, 90)


@cache
def encode_version(seed, is_full_size, comment):
    """Return a JPEG, and record the items that it holds."""
    content = encode_to_bytes(
        make_textured_image(seed, (300, 200)).reduce(1 if is_full_size else 2), "JPEG", quality=92, comment=comment
    )
    ITEMS_BY_CONTENT[content] = {(seed, item) for item in ("small", is_full_size and "full size", comment) if item}
    return content


class Killed(BaseException):
    pass


@contextmanager
def open_collection(database_path, kill_step=None, error=Killed):
    """From step `kill_step` on, each SQL statement and change to a file raises `error`, as if the process had died."""
    steps = count()

    def take_step(*args):
        if kill_step is not None and next(steps) >= kill_step:
            raise error
        return True

    def interrupt(function):
        return lambda *args, **kwargs: (take_step(), function(*args, **kwargs), take_step())[1]

    with closing(apsw.Connection(str(database_path))) as connection, ExitStack() as stack:
        connection.pragma("synchronous", "off")
        collection = sqlcbir.Collection(connection, register=False)
        # Only statements that write or end a transaction are steps.
        connection.exec_trace = lambda cursor, sql, params: "SELECT" in sql[:200].split("(")[0] or take_step()
        for name in "rename", "link", "unlink", "mkdir", "rmdir":
            stack.enter_context(mock.patch.object(os, name, interrupt(getattr(os, name))))
        with suppress(Killed):
            yield collection


class LibraryMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp())
        self.root, self.database_path = self.directory / "lib", self.directory / "photos.db"

    def teardown(self):
        shutil.rmtree(self.directory)

    def read_items(self, includes_trash=True):
        """Return every picture and metadata item on disk. A sidecar counts while its picture is beside it."""
        items = set()
        for path in self.root.rglob("*.jpg"):
            parts = path.relative_to(self.root).parts
            if includes_trash or parts[0] != ".sqlcbir-trash":
                file_items = ITEMS_BY_CONTENT[path.read_bytes()]
                sidecar = self.root.joinpath(*parts[-2:]).with_suffix(".txt")
                items |= file_items | {(seed, sidecar.read_text()) for seed, _ in file_items if sidecar.exists()}
        return items

    @initialize(initial_versions=st.lists(versions, min_size=len(PATHS), max_size=len(PATHS)))
    def create_library(self, initial_versions):
        for path, version in zip(PATHS, initial_versions, strict=True):
            self.write_photo(path, version, ingests=False)
        self.ingest(prunes=False)

    @rule(path=paths, version=versions, ingests=st.booleans())
    def write_photo(self, path, version, ingests):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_bytes(encode_version(*version))
        if ingests:
            self.ingest(prunes=False)

    @rule(path=paths)
    def delete_photo(self, path):
        (self.root / path).unlink(missing_ok=True)

    @rule(source=paths, destination=paths)
    def move_photo(self, source, destination):
        with suppress(FileNotFoundError):
            (self.root / source).rename(self.root / destination)

    @rule(path=paths, text=st.sampled_from(["label 1", "label 2"]))
    def write_sidecar(self, path, text):
        (self.root / path).with_suffix(".txt").write_text(text)

    @rule(prunes=st.booleans())
    def ingest(self, prunes):
        with closing(apsw.Connection(str(self.database_path))) as connection:
            connection.pragma("synchronous", "off")
            collection = sqlcbir.Collection(connection, register=False)
            collection.ingest(self.root, prune=prunes, executor=EXECUTOR, workers=1, lookup=False)

    @rule(image_id=st.integers(1, 8), choice=st.sampled_from(["keeper", "keep", None]))
    def store_choice(self, image_id, choice):
        with closing(apsw.Connection(str(self.database_path))) as connection:
            write_choices(Database(connection), {image_id: choice})

    @rule(preferred_id=st.integers(0, 6), kill_step=kill_steps)
    def trash(self, preferred_id, kill_step):
        expected = self.read_items(includes_trash=False)
        with open_collection(self.database_path, kill_step) as collection:
            collection.trash_spares(among=f"id = {preferred_id}" if preferred_id > 3 else None)
        assert self.read_items(includes_trash=False) == expected
        self.check_trash_is_listed()

    @rule(kill_step=kill_steps)
    def restore(self, kill_step):
        self.run_without_loss("restore_files", kill_step)

    @rule(kill_step=kill_steps)
    def empty(self, kill_step):
        self.run_without_loss("empty_trash", kill_step)

    def run_without_loss(self, method_name, kill_step):
        expected = self.read_items()
        with open_collection(self.database_path, kill_step) as collection:
            getattr(collection, method_name)()
        assert self.read_items() == expected
        if kill_step is None or kill_step % 2:  # Otherwise the next rule has to recover.
            self.check_trash_is_listed()

    def check_trash_is_listed(self):
        with open_collection(self.database_path) as collection:
            listed = {self.directory / file.trash_path for file in collection.list_trash()}
            assert collection.info()["trashed"] == len(listed)
        assert listed == set(self.root.glob(".sqlcbir-trash/**/*.jpg"))


TestLibraryMachine = LibraryMachine.TestCase
TestLibraryMachine.settings = settings(max_examples=settings().max_examples // 5, stateful_step_count=20)


@pytest.fixture
def _memoized_comparisons(monkeypatch):
    """Compare each pair of contents once. A comparison has no step at which `open_collection` could interrupt it."""
    comparisons = {}

    def compare_files_once(first, second):
        key = first.hash, second.hash
        comparisons[key] = comparisons.get(key) or compare_files(first, second)
        return comparisons[key]

    for module in decisions, partitioning:
        monkeypatch.setattr(module, "compare_files", compare_files_once)


@pytest.mark.usefixtures("_memoized_comparisons")
@pytest.mark.parametrize(("error", "stride"), [(Killed, 1), (apsw.FullError, 5)])
@pytest.mark.parametrize("method_name", ["trash_spares", "restore_files", "empty_trash"])
def test_operation_interrupted_at_any_step_is_completed_by_the_next(tmp_path, method_name, error, stride):
    machine = LibraryMachine()
    machine.create_library(
        [(1, True, ""), (1, False, ""), (1, True, ""), (2, True, ""), (2, False, ""), (2, True, "!")]
    )
    if method_name != "trash_spares":
        machine.trash(0, None)
    shutil.copytree(machine.directory, tmp_path / "initial")

    def run_interrupted(kill_step):
        shutil.rmtree(machine.directory)
        shutil.copytree(tmp_path / "initial", machine.directory)
        expected, report = machine.read_items(), None
        with suppress(DatabaseError, error), open_collection(machine.database_path, kill_step, error) as collection:
            report = getattr(collection, method_name)()
        assert machine.read_items() == expected
        with open_collection(machine.database_path) as collection:
            getattr(collection, method_name)()
        machine.check_trash_is_listed()
        with closing(apsw.Connection(str(machine.database_path))) as connection:
            rows = connection.execute("SELECT id, path, file_status FROM cbir_images ORDER BY id").fetchall()
        return report, (rows, sorted(machine.root.glob("*/*.jpg")))

    report, expected_state = run_interrupted(None)
    assert len(report.files) >= 3
    for kill_step in count(0, stride):
        report, state = run_interrupted(kill_step)
        assert state == expected_state, kill_step
        if report:
            break
    assert kill_step > 20
    machine.teardown()
