"""The Python API is typed: keywords are checked statically and at run time, and its return types are exported."""

import inspect
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import get_args, get_type_hints

import apsw
import numpy as np
import pytest
from numpy.typing import NDArray
from PIL import Image

import sqlcbir
from sqlcbir.dedup.options import DuplicateFilters
from sqlcbir.errors import OptionError
from sqlcbir.models.registry import MODEL_CHANNELS
from sqlcbir.search.query.options import OPTIONS

MODEL_FUNCTIONS = [sqlcbir.Collection.ingest, sqlcbir.Collection.add, sqlcbir.features]
# Each line with a comment must give the mypy error with that code. The other lines must give none.
USER_PROGRAM = """\
import sqlite3
import sqlcbir

photos = sqlcbir.Collection(sqlite3.connect("photos.db"))
report: sqlcbir.IngestReport = photos.ingest("photos", prune=True, subject=True)
matches: sqlcbir.Matches = photos.search("query.jpg", weights=0.5)
image_count: int = photos.info()["images"] + photos.train()["images"]
photos.trash_spares(kind="identical", prefer="originals/*")
photos.search(wieghts=0.5)  # call-arg
photos.search(k="5")  # arg-type
photos.ingest(prun=True)  # call-arg
photos.add({}, thumbnail=False)  # call-arg
photos.trash_spares(prefr="originals/*")  # call-arg
photos.info()["imgaes"]  # typeddict-item
sqlcbir.features("query.jpg", subjcet=True)  # call-arg
sqlcbir.Mtach  # attr-defined
"""


@pytest.mark.parametrize("function", [sqlcbir.Collection.search, *MODEL_FUNCTIONS])
def test_unknown_keyword_raises_option_error(function):
    with pytest.raises(OptionError, match=rf"{function.__name__}\(\) has no keyword 'txet'. Use .*text"):
        function(None, txet=True)


@pytest.mark.parametrize("function", MODEL_FUNCTIONS)
def test_every_model_channel_has_keyword(function):
    assert MODEL_CHANNELS.keys() <= inspect.signature(function).parameters.keys()


def test_search_forwards_every_keyword(monkeypatch):
    forwarded_options = {}
    monkeypatch.setattr("sqlcbir.collection.SearchRequest", forwarded_options.update)
    monkeypatch.setattr("sqlcbir.search.executor.find_matches", lambda *arguments: sqlcbir.Matches())
    options = {name: object() for name in OPTIONS}
    with closing(apsw.Connection(":memory:")) as connection:
        sqlcbir.Collection(connection).search(**options)
    assert forwarded_options == options


def test_duplicate_filters_match_signature():
    keywords = inspect.signature(sqlcbir.Collection.duplicates).parameters.keys()
    assert keywords - {"self", "min_score", "originals", "progress", "cache"} == DuplicateFilters.__optional_keys__


def test_trash_spares_rejects_filter_with_groups():
    with closing(apsw.Connection(":memory:")) as connection, pytest.raises(OptionError, match="Pass where to dupl"):
        sqlcbir.Collection(connection).trash_spares(groups=[], where="id = 1")


def test_mypy_rejects_misspelt_names(tmp_path):
    pytest.importorskip("mypy")
    (program := tmp_path / "program.py").write_text(USER_PROGRAM)
    # The project's directory provides the settings, and the cache that `make lint` has filled.
    command = [sys.executable, "-m", "mypy", program]
    output = subprocess.run(
        command, cwd=Path(__file__).parent.parent, capture_output=True, text=True, check=False
    ).stdout
    lines = enumerate(USER_PROGRAM.splitlines(), start=1)
    expected = [(str(number), line.partition("# ")[2]) for number, line in lines if "# " in line]
    assert re.findall(r"program\.py:(\d+): error: .*\[(.+)\]$", output, re.MULTILINE) == expected, output


def collect_project_classes(annotation, classes):
    """Add the sqlcbir classes in `annotation` to the set `classes`, with those of their items and public fields."""
    nested = get_args(annotation)
    if inspect.isclass(annotation) and annotation.__module__.startswith("sqlcbir") and annotation not in classes:
        classes.add(annotation)
        fields = inspect.get_annotations(annotation)
        # `Duplicate.evidence` is an opaque value for the trash.
        nested = [fields[name] for name in fields.keys() - {"evidence"}] + [*getattr(annotation, "__orig_bases__", ())]
    for argument in nested:
        collect_project_classes(argument, classes)


def test_every_return_type_is_exported_and_documented():
    exports = {name: getattr(sqlcbir, name) for name in sqlcbir.__all__}
    # A class that is imported only under TYPE_CHECKING, and is not exported, raises NameError.
    namespace = {**vars(sqlcbir.collection), **exports, "np": np, "NDArray": NDArray, "Image": Image}
    classes = set()
    for name, method in inspect.getmembers(sqlcbir.Collection, inspect.isfunction):
        if not name.startswith("_"):
            collect_project_classes(eval(method.__annotations__["return"], namespace), classes)
    assert classes == set(filter(inspect.isclass, exports.values())) - {sqlcbir.Collection, sqlcbir.CbirError}
    page = (Path(__file__).parent.parent / "docs/python.md").read_text("utf-8")
    assert [name for name in exports if f"`{name}" not in page] == []


def test_info_and_train_return_declared_keys(library):
    with closing(apsw.Connection("photos.db")) as connection:
        collection = sqlcbir.Collection(connection)
        assert collection.info().keys() == get_type_hints(sqlcbir.CollectionInfo).keys()
        assert collection.train().keys() == get_type_hints(sqlcbir.CodebookInfo).keys()
