"""Report the progress, rate and remaining time of a long command on stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from time import monotonic

from sqlcbir.cli.output import print_stderr
from sqlcbir.ingest.report import ProgressCallback

# Arguments: the stage name, the formatted progress, the count of finished files, and their total or None.
_RenderCallback = Callable[[str, str, int, int | None], None]

_LOG_INTERVAL_SECONDS = 10
# After this long without a result, as in a long video, the time since the last one is shown.
_SLOW_ITEM_SECONDS = 10


class _StageProgress:
    """The progress of one stage. The rate is measured from its first result, to exclude loading and compilation."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._first_sample: tuple[float, int] | None = None
        self._last_count: int | None = None
        self._last_change_time = 0.0

    def format_progress(self, done_count: int, total_count: int | None) -> str:
        now = monotonic()
        if done_count != self._last_count:
            self._last_count, self._last_change_time = done_count, now
        text = self._format_counts(done_count, total_count, now)
        if text and (seconds := round(now - self._last_change_time)) >= _SLOW_ITEM_SECONDS:
            return f"{text}, {timedelta(seconds=seconds)} on the current item"
        return text

    def _format_counts(self, done_count: int, total_count: int | None, now: float) -> str:
        if not done_count:
            return "" if total_count is None else f"0 of {total_count:,}"
        start_time, start_count = self._first_sample = self._first_sample or (now, done_count)
        parts = [f"{done_count:,}" if total_count is None else f"{done_count:,} of {total_count:,}"]
        if done_count > start_count and now > start_time:
            rate = (done_count - start_count) / (now - start_time)
            parts.append(f"{rate:,.{0 if rate >= 10 else 1}f} a second")
            if total_count is not None:
                parts.append(f"{timedelta(seconds=round((total_count - done_count) / rate))} left")
        return ", ".join(parts)


@contextmanager
def open_progress_display() -> Iterator[ProgressCallback]:
    """Yield a progress callback. It draws a bar if stderr is a terminal, and otherwise prints periodic lines."""
    with _open_progress_bar() if sys.stderr.isatty() else nullcontext(_make_log_renderer()) as render:
        stage = _StageProgress("")

        def update_progress(name: str, done_count: int, total_count: int | None) -> None:
            nonlocal stage
            if name != stage.name:
                stage = _StageProgress(name)
            render(name, stage.format_progress(done_count, total_count), done_count, total_count)

        yield update_progress


@contextmanager
def _open_progress_bar() -> Iterator[_RenderCallback]:
    from rich import progress
    from rich.console import Console

    columns = ("{task.description}", progress.BarColumn(), "{task.fields[text]}")
    # `soft_wrap` prints long lines, such as a failed file's path, above the bar without inserting line breaks.
    console = Console(stderr=True, soft_wrap=True)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Starting", total=None, text="")
        yield lambda name, text, done_count, total_count: bar.update(
            task, description=name, text=text, completed=done_count, total=total_count
        )


def _make_log_renderer() -> _RenderCallback:
    """Return a callback that prints at most one line every `_LOG_INTERVAL_SECONDS`."""
    last_log_time = monotonic()

    def render(name: str, text: str, done_count: int, total_count: int | None) -> None:
        nonlocal last_log_time
        if text and monotonic() - last_log_time >= _LOG_INTERVAL_SECONDS:
            print_stderr(f"{name}: {text}")
            last_log_time = monotonic()

    return render
