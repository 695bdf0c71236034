import os

from sqlcbir.filesystem import file_state
from tests.support.ingest_fixtures import encode_block_image, patch_stat, rewrite_preserving_mtime, write_file


def test_rewrite_with_equal_size_and_mtime_is_detected_where_stat_reports_the_creation_time(library, monkeypatch):
    real_stat = os.stat
    patch_stat(monkeypatch, lambda path, stat_result: {"st_ctime_ns": 1})
    monkeypatch.setattr(file_state, "_STAT_REPORTS_CREATION_TIME", True)
    path = write_file(library.photo_directory / "a.bmp", encode_block_image(1, "BMP"))
    library.ingest()
    assert library.ingest() == {"unchanged": 1}
    with monkeypatch.context() as context:
        context.setattr(os, "stat", real_stat)  # The helper waits for the real ctime to change.
        rewrite_preserving_mtime(path, encode_block_image(2, "BMP"))
    assert library.ingest() == {"changed": 1}
