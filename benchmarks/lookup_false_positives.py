"""Measures the false positive rate of `lookup` for photos that are not in the collection.

    python -m benchmarks.lookup_false_positives DATA

Each photo is looked up among all the others, unmodified, and every fifth also under the eight tuning augmentations.
Matched pairs are printed, because a dataset may contain duplicates. Caltech has many, so it is reported separately.
"""

import sys
from collections import Counter
from pathlib import Path

import apsw

import sqlcbir
from benchmarks.suites.lookup import make_augmented_queries
from benchmarks.support.hard_augmentations import TUNING_AUGMENTATIONS
from benchmarks.support.labelled_dataset import print_table

DATASET_NAMES = "wang", "cars", "objects", "caltech"


def measure_false_positives(data_directory):
    """Return (dataset, query count, false positive count, rate) for each dataset in `data_directory`."""
    paths = {name: sorted(Path(data_directory, name).glob("*/*.jpg")) for name in DATASET_NAMES}
    collection = sqlcbir.Collection(apsw.Connection(":memory:"))
    collection.ingest(*(Path(data_directory, name) for name in DATASET_NAMES))
    rows = []
    for name, files in paths.items():
        queries = [(file, file) for file in files]
        for augmented_queries in make_augmented_queries(
            files[2::5], TUNING_AUGMENTATIONS, Path(data_directory)
        ).values():
            queries += zip(files[2::5], augmented_queries, strict=True)
        false_positives = Counter()
        for file, query in queries:
            relative_path = "/".join(file.parts[-3:])
            for match in collection.lookup(query, where="path NOT GLOB ?", params=[f"*{relative_path}"])[:1]:
                false_positives[relative_path, "/".join(Path(match.path).parts[-3:])] += match.kind != "shot"
        print(
            *(
                f"{query_name} matched {match_name} {count} times"
                for (query_name, match_name), count in (+false_positives).items()
            ),
            sep="\n",
        )
        rows.append((name, len(queries), false_positives.total(), f"{false_positives.total() / len(queries):.2%}"))
    return rows


if __name__ == "__main__":
    print_table("Absent photos", ("set", "queries", "false positives", "rate"), measure_false_positives(sys.argv[1]))
