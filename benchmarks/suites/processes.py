"""Times complete commands and Datasette pages. The baseline process only imports numba and calls one cached kernel."""

import os
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks import server
from benchmarks.support.synthetic_corpus import SyntheticCorpus
from benchmarks.support.timing import (
    COMPARISON_COLUMNS,
    SQLCBIR_COMMAND,
    format_duration,
    measure_peak_memory,
    print_comparison,
    print_heading,
    print_row,
    run_command,
    time_interleaved,
)

_BASELINE_SCRIPT = """
import numba
import numpy

@numba.njit(cache=True)
def total(values):
    result = 0
    for value in values:
        result += value
    return result

total(numpy.arange(3))
"""
_MAX_RATIO_BY_SIZE = {1000: 1.5, 1_000_000: 4}


def report_command_times(corpus: SyntheticCorpus, sizes):
    """Report the wall time of each command as a new process, and the peak memory of `search`."""
    query = corpus.query_files[0]
    print_heading("A whole process", *COMPARISON_COLUMNS)
    with tempfile.TemporaryDirectory() as temp_directory:
        baseline_script = Path(temp_directory, "bare.py")
        baseline_script.write_text(_BASELINE_SCRIPT)
        for size in sizes:
            search = [*SQLCBIR_COMMAND, "search", corpus.ensure_database(size), query]
            times = time_interleaved(
                {
                    "sqlcbir": lambda argv=search: run_command(*argv),
                    "bare": lambda: run_command(sys.executable, baseline_script),
                },
                9,
            )
            print_comparison(
                f"`search` at {size:,}",
                times["sqlcbir"],
                "bare numba",
                times["bare"],
                max_time_ratio=_MAX_RATIO_BY_SIZE.get(size),
            )

    print_heading("Other commands, whole", "command", *(f"{size:,}" for size in sizes))
    order_by = "SELECT path FROM cbir_images ORDER BY cbir_sim(features, cbir_file(:query)) DESC LIMIT 14"
    for name, (command, *arguments) in {
        "`info`": ["info"],
        "`search --id`": ["search", "--id", 1],
        "`search --color`": ["search", "--color", "red:30"],
        "`search --any-orientation`": ["search", query, "--any-orientation"],
        "`search --method clusters`": ["search", query, "--method", "clusters"],
        "`search --method centroid`": ["search", query, "--method", "centroid"],
        "`sql` with `ORDER BY cbir_sim`": ["sql", order_by, "-p", "query", query],
    }.items():
        command_lines = {size: [*SQLCBIR_COMMAND, command, corpus.ensure_database(size), *arguments] for size in sizes}
        times = time_interleaved(
            {size: lambda argv=argv: run_command(*argv) for size, argv in command_lines.items()}, 3
        )
        print_row(name, *map(format_duration, times.values()))
    peaks = [measure_peak_memory(*SQLCBIR_COMMAND, "search", corpus.ensure_database(size), query) for size in sizes]
    print_row("peak memory of `search` (target: under 1,000 MB)", *(f"{peak / 1e6:,.0f} MB" for peak in peaks))


def report_slider_latency(corpus: SyntheticCorpus, sizes):
    """Report the latency of slider requests, with one client and with eight."""
    print_heading(
        "Datasette, on loopback",
        "images",
        "a slider move: median",
        "95th percentile",
        "median with 8 clients at once",
        "errors",
    )
    for size in sizes:
        metrics = server.measure_server_latency(corpus.ensure_database(size))
        times = (metrics[f"{name}_ms"] / 1e3 for name in ("slider_median", "slider_p95", "clients_slider_median"))
        print_row(f"{size:,}", *map(format_duration, times), metrics["errors"])


def report_page_latency(corpus: SyntheticCorpus, sizes):
    """Report the latency of each plugin page against Datasette's table page."""
    database = corpus.ensure_database(size := min(max(sizes), 100_000))
    print_heading(f"Each page at {size:,}, with its search", *COMPARISON_COLUMNS)
    upload = corpus.query_files[0].read_bytes()
    with server.run_server(database) as gallery_url, closing(server.TimingClient(gallery_url)) as client:

        def report_page(name, page, body=None, /, **arguments):
            requests = {
                "sqlcbir": lambda: client.time_request(page, body, **arguments),
                "table": lambda: client.time_request(f"/{database.stem}/cbir_images"),
            }
            times = time_interleaved(requests, 9)
            print_comparison(name, times["sqlcbir"], "the table page", times["table"], max_time_ratio=2)

        report_page("the gallery", "")
        report_page("its last page, newest first", "", sort="newest", page=10**6)
        report_page("a folder", "", folder="0000")
        report_page("by name", "", name="12")
        report_page("by date", "", taken_from="2021")
        report_page("folder suggestions", "folders.json", q="0")
        report_page("colour families", "families")
        report_page("a search", "search", id=7)
        report_page("one photo", "image/7")
        report_page("an upload, with its verdict", "features.json", upload, verdict=1)
        first_open_ms = client.time_request("duplicates")
        print_row("the review, first opened", format_duration(first_open_ms / 1e3), "", "", "")
        while b"cbir-progress" in client.response_body:
            client.time_request("duplicates")
        report_page("the review, once it is done", "duplicates")
        os.utime(database)
        print_row("the gallery, first after a write", format_duration(client.time_request("") / 1e3), "", "", "")
        assert not client.error_count
