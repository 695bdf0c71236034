"""Evaluates colour search on photos of cars that are labelled with the car's colour.

    python -m benchmarks.colors DATA

The metric is R-precision: the precision of the first R results, where R is the number of cars with that colour.
"""

import json
import sys
from pathlib import Path

import apsw

import sqlcbir

QUERIES_BY_LABEL = {
    "red": ("red", "#c00", "#f00"),
    "yellow": ("yellow", "gold", "#ff0"),
    "black": ("black",),
    "white": ("white",),
}


def measure_color_precision(data_directory):
    """Return the R-precision of each colour query on the `cars` dataset in `data_directory`."""
    paths = sorted(Path(data_directory).glob("cars/*/*"))
    collection = sqlcbir.Collection(apsw.Connection(":memory:"))
    labels = dict(
        zip(collection.add([(str(path), path) for path in paths]), (path.parent.name for path in paths), strict=True)
    )
    precisions = {}
    for label, queries in QUERIES_BY_LABEL.items():
        relevant_count = list(labels.values()).count(label)
        for color in queries:
            precisions[color] = (
                sum(labels[match.id] == label for match in collection.search(color=color, k=relevant_count))
                / relevant_count
            )
    return precisions


if __name__ == "__main__":
    print(json.dumps(measure_color_precision(sys.argv[1]), indent=2))
