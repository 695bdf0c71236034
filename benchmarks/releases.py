"""Times this checkout against another, such as the last release. Each uses a database that it ingested itself.

git worktree add ../release COMMIT
python -m benchmarks.releases DATA ../release [--size 100000]
"""

import os
import sys
from pathlib import Path

import click

from benchmarks.support.synthetic_corpus import SyntheticCorpus
from benchmarks.support.timing import (
    COMPARISON_COLUMNS,
    measure_peak_memory,
    print_comparison,
    print_heading,
    remove_file,
    run_command,
    time_interleaved,
)

WARM_SCRIPT_TEMPLATE = """
import sys, timeit, apsw, sqlcbir
photos = sqlcbir.Collection(connection := apsw.Connection(sys.argv[1]))
def work():
    for image_id in range(1, 41):
        {}
work()
print(min(timeit.repeat(work, number=1, repeat=5)) / 40)
"""
WARM_STATEMENTS = {
    "a warm search": "photos.search(id=image_id)",
    "with `explain`": "photos.search(id=image_id, explain=True)",
    "with feedback": "photos.search(id=[image_id, 50], unlike_id=60)",
    "`cbir_sim` on 1,000 rows": (
        "connection.execute('SELECT max(cbir_sim(features, (SELECT features FROM cbir_images WHERE id = 1))) "
        "FROM cbir_images WHERE id <= 1000').get"
    ),
}


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("other", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
@click.option("--size", default=10_000, help="A multiple of 1,000.")
@click.option("--cache", default=Path(__file__).parent / "cache", help="The cache directory for generated collections.")
def main(data, other, size, cache):
    corpus = SyntheticCorpus(data, cache)
    directories, scratch_database = corpus.ensure_directories(size), corpus.cache_directory / "scratch.db"
    databases = {
        Path(__file__).parent.parent: corpus.ensure_database(size),
        other: corpus.cache_directory / f"{other.name}-{size}.db",
    }

    def build_python_command(checkout, *arguments):
        paths = os.pathsep.join([str(checkout), str(checkout / "datasette_plugins")])
        return "env", f"PYTHONPATH={paths}", sys.executable, "-P", *arguments

    def build_commands(checkout, database):
        sqlcbir = build_python_command(checkout, "-m", "sqlcbir")
        # 0.1.0 stores no keypoints.
        parity_flags = ["--no-lookup"] * ("--no-lookup" in run_command(*sqlcbir, "ingest", "--help").stdout)
        return {
            "`--help`": (*sqlcbir, "--help"),
            "`search --help`": (*sqlcbir, "search", "--help"),
            "`info`": (*sqlcbir, "info", database),
            "Datasette's start": build_python_command(checkout, "-m", "datasette", database, "--get", "/"),
            "`search --id`": (*sqlcbir, "search", database, "--id", 1),
            "`search IMAGE`": (*sqlcbir, "search", database, corpus.query_files[0]),
            "`ingest` of Wang, without keypoints": (*sqlcbir, "ingest", scratch_database, data / "wang", *parity_flags),
            "`ingest` with nothing new": (*sqlcbir, "ingest", database, *directories),
        }

    print_heading(f"Beside {other.name}, on {size:,} images", *COMPARISON_COLUMNS)
    current_commands, other_commands = (build_commands(*pair) for pair in databases.items())
    run_command(*other_commands["`ingest` with nothing new"])
    for name in current_commands:
        operations = {
            command: lambda command=command: (remove_file(scratch_database), run_command(*command))
            for command in (current_commands[name], other_commands[name])
        }
        time_interleaved(operations, 1)  # This compiles the kernels.
        current_seconds, other_seconds = time_interleaved(operations, 5).values()
        print_comparison(name, current_seconds, other.name, other_seconds)
    megabytes = [
        measure_peak_memory(*checkout_commands["`ingest` with nothing new"]) // 10**6
        for checkout_commands in (current_commands, other_commands)
    ]
    for name, statement in WARM_STATEMENTS.items():
        scripts = [
            build_python_command(checkout, "-c", WARM_SCRIPT_TEMPLATE.format(statement), path)
            for checkout, path in databases.items()
        ]
        current_seconds, other_seconds = (float(run_command(*script).stdout) for script in scripts)
        print_comparison(name, current_seconds, other.name, other_seconds)
    print("\nPeak memory of the ingest with nothing new: {} MB, beside {} MB.".format(*megabytes))


if __name__ == "__main__":
    main()
