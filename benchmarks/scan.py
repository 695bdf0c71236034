"""Times the exact scan against Faiss, and its slower variants against another checkout, such as the last release.

python -m benchmarks.scan DATA CHECKOUT [--size 100000 --size 1000000]
"""

import os

# Use one thread for NumPy, which reads these variables at import.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import json
import sys
from pathlib import Path

import click

from benchmarks.suites.search import report_neighbors, report_thread_scaling
from benchmarks.support.synthetic_corpus import SyntheticCorpus
from benchmarks.support.timing import COMPARISON_COLUMNS, print_comparison, print_heading, remove_file, run_command

# Copies the features into a database of the checkout's own format.
COPY_SCRIPT = """
import sys, apsw, sqlcbir
rows = apsw.Connection(sys.argv[1]).execute("SELECT path, features FROM cbir_images ORDER BY id")
sqlcbir.Collection(apsw.Connection(sys.argv[2])).add(rows, thumbnails=False)
"""
# Prints the mean seconds of each variant over ten queries, as the minimum of three runs.
VARIANTS_SCRIPT = """
import json, sys, timeit, apsw, sqlcbir
photos = sqlcbir.Collection(apsw.Connection(sys.argv[1]))
variants = {
    "feedback: 3 liked, 2 disliked": lambda image_id: photos.search(id=[image_id, 11, 12], unlike_id=[13, 14], k=20),
    "two colours": lambda image_id: photos.search(color=f"#c00:60,white:{20 + image_id}", k=20),
    "any orientation": lambda image_id: photos.search(id=image_id, any_orientation=True, k=20),
}
print(json.dumps({
    name: min(timeit.repeat(lambda: list(map(search, range(1, 11))), number=1, repeat=3)) / 10
    for name, search in variants.items()
}))
"""


def run_script(checkout, script, *arguments):
    """Run the Python `script` with the sqlcbir of `checkout`, and return its output."""
    environment = {**os.environ, "PYTHONPATH": str(checkout)}
    return run_command(sys.executable, "-P", "-c", script, *arguments, env=environment).stdout


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False))
@click.argument("other", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
@click.option("--size", "sizes", type=int, multiple=True, default=[100_000, 1_000_000], help="A multiple of 1,000.")
@click.option("--cache", default=Path(__file__).parent / "cache", help="The cache directory for generated collections.")
def main(data, other, sizes, cache):
    corpus = SyntheticCorpus(data, cache)
    report_thread_scaling(corpus, sorted(sizes))
    print_heading(f"Beside {other.name}, on {max(sizes):,} images, with all cores", *COMPARISON_COLUMNS)
    database = corpus.ensure_database(max(sizes))
    if not (other_database := database.with_name(f"{other.name}-{database.name}")).exists():
        run_script(other, COPY_SCRIPT, database, partial_path := remove_file(other_database.with_suffix(".part")))
        partial_path.rename(other_database)
    current_times = json.loads(run_script(Path(__file__).parent.parent, VARIANTS_SCRIPT, database))
    other_times = json.loads(run_script(other, VARIANTS_SCRIPT, other_database))
    for name, seconds in current_times.items():
        print_comparison(name, seconds, other.name, other_times[name], max_time_ratio=0.5)
    report_neighbors(corpus, sizes)


if __name__ == "__main__":
    main()
