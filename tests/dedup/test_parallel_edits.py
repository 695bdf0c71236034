import os
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from sqlcbir.dedup.grouping import edit_graph, pair_comparer, process_pool
from sqlcbir.dedup.grouping.process_pool import ProcessPool


def set_worker_count(monkeypatch, worker_count):
    for module in edit_graph, pair_comparer, process_pool:
        monkeypatch.setattr(module, "WORKER_COUNT", worker_count)


@pytest.fixture
def _always_use_children(monkeypatch):
    monkeypatch.setattr(pair_comparer, "_LOCAL_PAIR_COUNT", 0)
    set_worker_count(monkeypatch, 2)


@pytest.mark.usefixtures("_always_use_children")
def test_pool_reuses_its_child_and_runs_locally_after_an_error():
    with closing(ProcessPool()) as pool:
        child_pid = pool.call_function(os.getpid)
        assert pool.call_function(os.getpid) == child_pid != os.getpid()
        with pytest.raises(ValueError, match="invalid literal"):
            pool.call_function(int, "text")
        assert pool.call_function(os.getpid) == os.getpid()


@pytest.mark.usefixtures("_always_use_children")
def test_children_and_the_cache_give_the_same_groups_as_one_worker(workspace, monkeypatch):
    random = np.random.default_rng(0)
    for photo_index in range(3):
        noise = Image.fromarray(random.integers(0, 256, (30, 40, 3), np.uint8))
        photo = noise.resize((400, 300), Image.Resampling.BICUBIC)
        for margin in range(0, 60, 10):
            workspace.save(f"lib/{photo_index}-{margin}.jpg", photo.crop((margin, margin, 400 - margin, 300)))
    workspace.ingest()
    set_worker_count(monkeypatch, 1)
    expected = workspace.collection.duplicates(kind="edit", cache=False)
    assert list(map(len, expected)) == [6, 6, 6]

    set_worker_count(monkeypatch, 2)
    monkeypatch.setattr(edit_graph, "_QUERY_BATCH_SIZE", 4)
    monkeypatch.setattr(edit_graph, "classify_pair", None)  # Only a child can compare a pair.
    assert workspace.collection.duplicates(kind="edit") == expected

    monkeypatch.setattr(ProcessPool, "call_function", None)  # Only the cache has the results.
    assert workspace.collection.duplicates(kind="edit") == expected
