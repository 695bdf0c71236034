"""The progress display during one slow item."""

from sqlcbir.cli import progress


def test_slow_item_shows_its_elapsed_time_until_it_finishes(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(progress, "monotonic", lambda: now)
    with progress.open_progress_display() as report:
        for now, done_count in (0, 0), (75, 0), (90, 1):  # noqa: B007 - the clock reads `now`.
            report("Sampling videos", done_count, 2)
    assert capsys.readouterr().err.splitlines() == [
        "Sampling videos: 0 of 2, 0:01:15 on the current item",
        "Sampling videos: 1 of 2",
    ]
