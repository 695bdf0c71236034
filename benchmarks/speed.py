"""Times each feature against its baseline, through Python, SQL, the command line and Datasette, and prints Markdown.

    python -m benchmarks.speed DATA [--size 1000 --size 100000] [--only top-k]

The first run generates the collections, which takes about 20 minutes on two cores and 6 GB of disk.
"""

import os

# Use one thread for sqlcbir and the baselines. NumPy reads these variables at import.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import platform
from pathlib import Path

import click

from benchmarks.suites import ingest, linked_tables, lookup, processes, search
from benchmarks.support.synthetic_corpus import SyntheticCorpus

BENCHMARKS = {
    "ingest": ingest.report_ingest_speed,
    "writer": ingest.report_writer_throughput,
    "growth": ingest.report_scaling,
    "edits": ingest.report_edit_scaling,
    "top-k": search.report_top_k,
    "kinds": search.report_search_variants,
    "neighbors": search.report_neighbors,
    "rows": search.report_row_functions,
    "lookup": lookup.report_lookup_against_sift,
    "lookup-costs": lookup.report_lookup_costs,
    "tables": linked_tables.report_table_costs,
    "commands": processes.report_command_times,
    "datasette": processes.report_slider_latency,
    "pages": processes.report_page_latency,
}


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False))
@click.option(
    "--size", "sizes", type=int, multiple=True, default=[1000, 100_000, 1_000_000], help="A multiple of 1,000."
)
@click.option("--only", type=click.Choice(list(BENCHMARKS)), multiple=True, default=list(BENCHMARKS))
@click.option("--cache", default=Path(__file__).parent / "cache", help="The cache directory for generated collections.")
def main(data, sizes, only, cache):
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    corpus = SyntheticCorpus(data, cache)
    for name in only:
        BENCHMARKS[name](corpus, sorted(sizes))


if __name__ == "__main__":
    main()
