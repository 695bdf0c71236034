"""Timing, subprocess and Markdown report helpers for the speed benchmarks."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

SQLCBIR_COMMAND = [sys.executable, "-m", "sqlcbir"]
_PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def get_cpu_time():
    """Return the CPU seconds used by this process and by the children that it has waited for."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def time_call(operation, clock=time.perf_counter):
    """Return the seconds that `operation()` takes, according to `clock`."""
    start = clock()
    operation()
    return clock() - start


def time_interleaved(operations, round_count, clock=time.perf_counter):
    """Return the median seconds of each of `operations`, by name. Runs are interleaved to cancel load changes."""
    times = {name: [] for name in operations}
    for _ in range(round_count):
        for name, operation in operations.items():
            times[name].append(time_call(operation, clock))
    return {name: statistics.median(samples) for name, samples in times.items()}


def time_per_query(search, queries):
    """Return the mean seconds of `search` on `queries`, after a warm-up. Not the median: pruning skews the cost."""
    search(queries[0])
    return statistics.mean(time_call(lambda query=query: search(query)) for query in queries)


def run_command(*command, **options):
    """Run `command`, capturing its output as text, and raise if it fails."""
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, **options)


def measure_peak_memory(*command):
    """Return the peak resident set size of `command`, in bytes."""
    return int(run_command(sys.executable, "-c", _PEAK_MEMORY_SCRIPT, *command).stdout)


def remove_file(path):
    """Delete the file at `path` if it exists, and return `path`."""
    Path(path).unlink(missing_ok=True)
    return path


def format_duration(elapsed):
    """Format `elapsed`, in seconds, with three significant digits and a unit."""
    scale, unit = (1, "s") if elapsed >= 1 else (1e3, "ms") if elapsed >= 1e-4 else (1e6, "µs")
    return f"{elapsed * scale:.3g} {unit}"


def print_heading(title, *columns):
    """Print `title` and the header of a Markdown table with `columns`."""
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    """Print `cells` as a row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_comparison(label, sqlcbir_seconds, baseline_name, baseline_seconds, min_speedup=None, max_time_ratio=None):
    """Print a row that compares `sqlcbir_seconds` with `baseline_seconds`.

    The target is either `min_speedup` times as fast as the baseline, or at most `max_time_ratio` times its time.
    """
    show_time_ratio = max_time_ratio or (sqlcbir_seconds > baseline_seconds and not min_speedup)
    ratio = (
        f"{sqlcbir_seconds / baseline_seconds:.2f}× the time"
        if show_time_ratio
        else f"{baseline_seconds / sqlcbir_seconds:.2f}× as fast"
    )
    if max_time_ratio:
        target, is_met = f"at most {max_time_ratio}×", sqlcbir_seconds / baseline_seconds <= max_time_ratio
    else:
        target, is_met = f"{min_speedup}×", baseline_seconds / sqlcbir_seconds >= (min_speedup or 0)
    outcome = f"{target}, {'met' if is_met else '**missed**'}" if min_speedup or max_time_ratio else ""
    print_row(
        label, format_duration(sqlcbir_seconds), f"{baseline_name}: {format_duration(baseline_seconds)}", ratio, outcome
    )


COMPARISON_COLUMNS = ("work", "sqlcbir", "beside", "ratio", "target")
