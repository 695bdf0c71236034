"""Checks id assignment against a reference model, under random renames, copies, links, edits and deletions."""

import hashlib
import itertools
import os
import shutil
import tempfile
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import apsw
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from tests.support.ingest_fixtures import PhotoLibrary
from tests.support.synthetic_images import encode_to_bytes, make_textured_image

FILE_NAMES = st.sampled_from(["a", "b", "c", "x/a", "x/b", "y/a"])
FILE_INDEX = st.integers(0, 5)


@cache
def encode_version(seed, edit_count):
    return encode_to_bytes(make_textured_image(seed, (192, 128)).point(lambda level: level + 3 * edit_count), "JPEG")


@dataclass(frozen=True)
class FileModel:
    seed: int
    edit_count: int = 0
    id: int | None = None  # The id of its row after the last ingest.

    @property
    def hash(self):
        return hashlib.sha256(encode_version(self.seed, self.edit_count)).digest()[:16]


class IdStabilityMachine(RuleBasedStateMachine):
    def __init__(self, executor):
        super().__init__()
        base_directory = Path(tempfile.mkdtemp())
        for directory in "x", "y":
            (base_directory / "photos" / directory).mkdir(parents=True)
        self.library = PhotoLibrary(base_directory, apsw.Connection(str(base_directory / "photos.db")))
        self.library.connection.pragma("synchronous", "off")
        self.library.executor = executor
        self.files, self.rows, self.hard_linked_hashes = {}, {}, set()
        self.counter = itertools.count(1)
        for name in "a", "b", "x/a":
            self.create_file(name)
        self.ingest(prune=False)

    def teardown(self):
        with closing(self.library.connection):
            shutil.rmtree(self.library.base_directory)

    def get_path(self, name):
        return self.library.photo_directory / f"{name}.jpg"

    def select_name(self, index):
        return sorted(self.files)[index % len(self.files)]

    def write_file(self, name, file):
        self.get_path(name).unlink(missing_ok=True)
        self.get_path(name).write_bytes(encode_version(file.seed, file.edit_count))
        os.utime(self.get_path(name), (next(self.counter),) * 2)
        self.files[name] = file

    @rule(name=FILE_NAMES)
    def create_file(self, name):
        self.write_file(name, FileModel(next(self.counter)))

    @rule(index=FILE_INDEX)
    def edit_file(self, index):
        file = self.files[name := self.select_name(index)]
        self.write_file(name, replace(file, edit_count=file.edit_count + 1))

    @rule(index=FILE_INDEX, new_name=FILE_NAMES)
    def rename_file(self, index, new_name):
        if (old_name := self.select_name(index)) != new_name:
            self.get_path(new_name).unlink(missing_ok=True)
            self.get_path(old_name).rename(self.get_path(new_name))
            self.files[new_name] = self.files.pop(old_name)

    @rule(index=FILE_INDEX, new_name=FILE_NAMES)
    def copy_file(self, index, new_name):
        if (old_name := self.select_name(index)) != new_name:
            self.write_file(new_name, replace(self.files[old_name], id=None))

    @rule(index=FILE_INDEX, new_name=FILE_NAMES)
    def create_hard_link(self, index, new_name):
        if (old_name := self.select_name(index)) != new_name:
            self.get_path(new_name).unlink(missing_ok=True)
            os.link(self.get_path(old_name), self.get_path(new_name))
            self.files[new_name] = replace(self.files[old_name], id=None)
            self.hard_linked_hashes.add(self.files[old_name].hash)

    @rule(index=FILE_INDEX, new_name=FILE_NAMES)
    def create_symlink(self, index, new_name):
        if (old_name := self.select_name(index)) != new_name:
            self.get_path(new_name).unlink(missing_ok=True)
            self.get_path(new_name).symlink_to(self.get_path(old_name))
            self.files.pop(new_name, None)

    @precondition(lambda self: len(self.files) > 1)
    @rule(index=FILE_INDEX)
    def delete_file(self, index):
        self.get_path(name := self.select_name(index)).unlink()
        del self.files[name]

    @rule(prune=st.booleans())
    def ingest(self, prune):
        for link in self.library.photo_directory.rglob("*.jpg"):
            if not link.exists():  # Ingest would treat a broken link as an offline volume.
                link.unlink()
        self.library.ingest(prune=prune)
        ids, statuses = self.library.get_ids(), self.library.get_statuses()
        hashes = dict(self.library.query("SELECT id, hash FROM cbir_images"))
        present_hashes = {name: hashes[image_id] for name, image_id in ids.items() if image_id not in statuses}
        assert present_hashes == {name: file.hash for name, file in self.files.items()}
        assert set(statuses.values()) <= (set() if prune else {"missing"})
        assert prune or hashes.keys() >= self.rows.keys()
        for name, file in self.files.items():
            self.assert_id_assignment(name, file, ids[name])
        self.rows = {image_id: row for image_id, row in self.rows.items() if image_id in statuses}
        self.files = {name: replace(file, id=ids[name]) for name, file in self.files.items()}
        self.rows |= {file.id: (name, file) for name, file in self.files.items()}

    def assert_id_assignment(self, name, file, image_id):
        stored_hashes = {row.hash for _, row in self.rows.values()}
        if image_id in self.rows and self.rows[image_id][1].seed != file.seed:
            # A file may count as an edit only if it overwrote a file whose content exists nowhere else.
            old_name, old_file = self.rows[image_id]
            assert (old_name, file.hash in stored_hashes) == (name, False)
            assert not any(
                other.hash == old_file.hash and other.id in (None, old_file.id) for other in self.files.values()
            )
        if file.id is None:
            return
        old_name, old_file = self.rows[file.id]
        successor = self.files.get(old_name)
        if old_file.hash != file.hash:
            assert image_id == file.id or name != old_name or file.hash in stored_hashes
        elif name == old_name or not (successor and successor.seed == file.seed):
            # Hard links to one file are indistinguishable.
            assert image_id == file.id or file.hash in self.hard_linked_hashes


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_ids_follow_images_under_random_file_operations(shared_executor, has_inodes):
    test_settings = settings(max_examples=settings().max_examples // 2, stateful_step_count=25)
    run_state_machine_as_test(lambda: IdStabilityMachine(shared_executor), settings=test_settings)
