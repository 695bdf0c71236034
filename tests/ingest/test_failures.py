import os

import pytest

from sqlcbir.errors import CbirError
from sqlcbir.filesystem import content
from sqlcbir.ingest import failures
from sqlcbir.ingest.extraction import worker_client
from tests.support.ingest_fixtures import (
    encode_block_image,
    make_block_image,
    rewrite_preserving_mtime,
    start_ingest,
    write_file,
    write_numbered_images,
)


def get_failure_kinds(library):
    return dict(library.query("SELECT path, kind FROM cbir_failures"))


def reingest_decodes_files(library):
    """Run another ingest, and return True if it passes any file to a decoder."""
    stages = set()
    library.ingest(progress=lambda stage, done, total: stages.add(stage))
    return "Extracting" in stages


def test_corrupt_file_is_logged_every_ingest_but_decoded_once(library, caplog):
    library.write_images(a=1, cut=encode_block_image(2)[:400], empty=b"", text=b"hello", z=3)
    assert library.ingest() == {"added": 2, "failed": 3}
    caplog.clear()
    assert library.ingest() == {"unchanged": 2, "failed": 3}
    assert all(f"{name}.jpg: The " in caplog.text for name in ["cut", "empty", "text"])
    assert not reingest_decodes_files(library)
    assert not any(
        library.base_directory.name in error for (error,) in library.query("SELECT error FROM cbir_failures")
    )


def test_failure_is_deleted_when_file_is_repaired_or_deleted(library):
    library.write_images(repaired=b"bad", deleted=b"bad", corrupt=b"bad")
    library.ingest()
    library.write_images(repaired=1)
    (library.photo_directory / "deleted.jpg").unlink()
    assert library.ingest() == {"added": 1, "failed": 1}
    assert get_failure_kinds(library) == {"photos/corrupt.jpg": "refused"}


def test_corrupted_file_keeps_existing_row(library):
    library.write_images(a=1)
    library.ingest()
    expected = library.query("SELECT * FROM cbir_images")
    library.write_images(a=b"bad")
    assert library.ingest(prune=True) == {"failed": 1}
    assert library.query("SELECT * FROM cbir_images") == expected


def test_unsupported_file_is_retried_only_after_decoder_upgrade(library, monkeypatch):
    library.write_images(misnamed=b"%!PS" + bytes(64))
    for _ in range(2):
        assert library.ingest() == {"unsupported": {"EPS": 1}}
    assert not reingest_decodes_files(library)
    monkeypatch.setattr(failures, "_describe_decoders", lambda: "newer")
    assert reingest_decodes_files(library)


def test_heic_reports_install_hint_and_is_stored_after_install(library, tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif", reason="needs the heic extra")
    pillow_heif.from_pillow(make_block_image(1)).save(library.photo_directory / "a.HEIC")
    write_file(tmp_path / "without/sitecustomize.py", b"import sys; sys.modules['pillow_heif'] = None")
    process = start_ingest(
        library.database_path, library.photo_directory, env={**os.environ, "PYTHONPATH": str(tmp_path / "without")}
    )
    assert "Unsupported HEIC: 1. Install its decoder: pip install 'sqlcbir[heic]'" in process.communicate()[0]
    assert library.ingest() == {"added": 1}
    assert get_failure_kinds(library) == {}


def test_file_deleted_during_ingest_fails_alone(library):
    library.write_images(a=1, b=2)

    def delete_file(stage, done, total):
        if stage == "Extracting":
            (library.photo_directory / "a.jpg").unlink(missing_ok=True)

    assert library.ingest(progress=delete_file) == {"added": 1, "failed": 1}
    assert get_failure_kinds(library) == {"photos/a.jpg": "unreadable"}


def test_file_above_size_limit_fails(library, monkeypatch):
    monkeypatch.setattr(content, "MAX_FILE_BYTES", 5000)
    library.write_images(a=1, huge=encode_block_image(2) + bytes(5000))
    assert library.ingest() == {"added": 1, "failed": 1}


def test_repeated_crash_fails_one_file_and_transient_crash_fails_none(library, faulty_decoder):
    write_numbered_images(library.photo_directory, 20)
    for name, marker in {"0003": b"CRASH", "0005": b"NOISE", "0018": b"ONCE"}.items():
        write_file(library.photo_directory / f"{name}.jpg", encode_block_image(99) + marker)
    assert library.ingest(executor=None) == {"added": 19, "failed": 1}
    assert get_failure_kinds(library) == {"photos/0003.jpg": "crashed"}
    assert (faulty_decoder / "crashed").exists()


def test_decode_timeout_fails_one_file(library, faulty_decoder, monkeypatch):
    monkeypatch.setattr(worker_client, "DECODE_TIMEOUT_SECONDS", 1.5)
    library.write_images(a=1, b=encode_block_image(2) + b"HANG", c=3)
    assert library.ingest(executor=None) == {"added": 2, "failed": 1}
    assert get_failure_kinds(library) == {"photos/b.jpg": "hung"}


def test_worker_startup_failure_records_no_file_failure(library, faulty_decoder):
    (faulty_decoder / "sitecustomize.py").write_text("import os; os._exit(1)")
    library.write_images(a=1)
    with pytest.raises(CbirError, match="worker did not start"):
        library.ingest(executor=None)
    assert get_failure_kinds(library) == {}


def test_worker_startup_timeout_raises_error(library, faulty_decoder, monkeypatch):
    (faulty_decoder / "sitecustomize.py").write_text("import time; time.sleep(600)")
    monkeypatch.setattr(worker_client, "STARTUP_TIMEOUT_SECONDS", 0.3)
    library.write_images(a=1)
    with pytest.raises(CbirError, match=r"did not start within 0\.3 seconds"):
        library.ingest(executor=None)


def test_preallocated_download_is_retried_when_complete(library):
    complete_content = encode_block_image(1)
    file = write_file(library.photo_directory / "a.jpg", complete_content[:-150] + bytes(150))
    assert library.ingest() == {"failed": 1}
    rewrite_preserving_mtime(file, complete_content)
    assert library.ingest() == {"added": 1}
