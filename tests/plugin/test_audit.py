"""The audit page, and the job queue that it shares with the review."""

import html
import re
import sqlite3
import threading
from contextlib import closing

import pytest
from PIL import Image

import sqlcbir
from datasette_sqlcbir.review import jobs
from sqlcbir.audit import pipeline
from sqlcbir.errors import DatabaseError
from tests.support.html_parsing import find_link_url
from tests.support.review_library import backdate_database, create_library, ingest_library
from tests.support.synthetic_images import encode_to_bytes, make_shapes_image

BLANK_NAME = '<img src=x onerror="alert(1)">.png'


@pytest.fixture(scope="module")
def library_template(tmp_path_factory):
    root_directory = create_library(tmp_path_factory.mktemp("template")).parent
    Image.new("RGB", (600, 400), "gray").save(root_directory / "imgs/web" / BLANK_NAME)
    (root_directory / "imgs/web/zqbroken.jpg").write_bytes(b"\xff\xd8\xff not a photo")
    ingest_library(root_directory)
    return root_directory


@pytest.fixture
def audit_calls(monkeypatch):
    """The options of each audit that has run."""
    calls, run_audit = [], pipeline.run_audit
    monkeypatch.setattr(pipeline, "run_audit", lambda *arguments: calls.append(arguments[2]) or run_audit(*arguments))
    return calls


def parse_findings(page):
    """Return the check, the image id and the reason of each finding that has a picture."""
    return [
        (check, int(image_id), html.unescape(reason))
        for check, section in re.findall(r'<section id="audit-(\w+)">(.*?)</section>', page.text, re.DOTALL)
        for image_id, reason in re.findall(r'/image/(\d+)".*?<p><strong>(.*?)</strong>', section, re.DOTALL)
    ]


def test_page_lists_the_findings_of_the_python_api(site, connection, tmp_path):
    report = sqlcbir.Collection(connection).audit(originals=False)
    page = site.get(find_link_url(site.get(), "Audit"))
    assert (report.counts["duplicate"], report.counts["low_information"], report.counts["unreadable"]) == (5, 1, 1)
    assert parse_findings(page) == [(finding.check, finding.id, finding.reason) for finding in report if finding.id]
    assert all(text in page.text for text in (report.summary, report.skipped["leak"], "web/zqbroken.jpg"))
    assert "imgs/" not in page.text
    assert BLANK_NAME not in page.text
    assert BLANK_NAME in html.unescape(page.text)
    assert site.get(re.search(r'<img src="([^"]+)"', page.text)[1]).headers["content-type"] == "image/jpeg"


def test_folder_filter_gives_a_clean_or_an_empty_result(site):
    page = site.get("audit", folder="originals")
    assert "Audited 5 images: no problems found." in page.text
    assert "zqbroken" not in page.text
    assert "Audited 11 images" in site.get(find_link_url(page, "Audit everything")).text
    empty_page = site.get("audit", name="absent")
    assert "no photo passes this filter" in empty_page.text
    assert "no problems" not in empty_page.text


def test_report_is_cached_until_the_database_changes(site, audit_calls, tmp_path):
    for _ in range(3):
        assert "Audited 11 images" in site.get("audit").text
    assert [options.originals for options in audit_calls] == [False]
    make_shapes_image(0).save(tmp_path / "imgs/new.jpg")
    ingest_library(tmp_path)
    assert "Audited 12 images" in site.get("audit").text


def test_hidden_images_are_absent_even_after_an_audit_by_another_actor(open_site, connection, tmp_path):
    connection.execute("CREATE TABLE secrets (id INTEGER PRIMARY KEY, name TEXT, photo BLOB)")
    photos = (tmp_path / "imgs/originals/0.jpg").read_bytes(), encode_to_bytes(Image.new("RGB", (600, 400)), "PNG")
    connection.executemany("INSERT INTO secrets VALUES (NULL, 'Zqclassified', ?)", [(photo,) for photo in photos])
    sqlcbir.Collection(connection).ingest(table="secrets", column="photo", title="name", workers=1)
    backdate_database(tmp_path)
    site = open_site(metadata={"databases": {"photos": {"tables": {"secrets": {"allow": {"id": "ann"}}}}}})
    owner_page = site.get("audit", "ann")
    assert "Audited 13 images" in owner_page.text
    assert "Zqclassified" in owner_page.text
    (job,) = jobs._queues[site.datasette.get_database("photos")].jobs
    page = site.get("audit", run=job.id)
    assert "Audited 11 images" in page.text
    assert not re.search("zq|secrets|/(image|thumbnail)/1[23]", page.text, re.IGNORECASE)


@pytest.mark.parametrize(("table", "status"), [("cbir_failures", 200), ("cbir_images", 403)])
def test_failed_files_need_table_permissions(open_site, table, status):
    site = open_site(metadata={"databases": {"photos": {"tables": {table: {"allow": {"id": "ann"}}}}}})
    assert "zqbroken" in site.get("audit", "ann").text
    page = site.get("audit")
    assert page.status_code == status
    assert "zqbroken" not in page.text


def test_labels_omit_the_directories_that_display_paths_omit(open_site, tmp_path):
    database_path = tmp_path / "data" / "labeled.db"
    database_path.parent.mkdir()
    with closing(sqlite3.connect(database_path)) as connection:
        sqlcbir.Collection(connection).add(
            (
                f"../{directory}/{seed}.jpg",
                make_shapes_image(100 * palette + seed, palette=palette if seed else 3 - palette),
            )
            for palette, directory in ((1, "home/zqann/cats"), (2, "mnt/zqdisk/dogs"))
            for seed in range(20)
        )
        connection.commit()
    page = open_site(database_path).get("/-/cbir/labeled/audit")
    assert "labelled cats, looks like dogs" in page.text
    assert "zq" not in page.text


def test_error_is_shown_and_not_cached(site, monkeypatch):
    def raise_error(*arguments):
        raise DatabaseError("The <disk> failed.")

    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "run_audit", raise_error)
        page = site.get("audit", folder="web")
    assert page.status_code == 400
    assert "The &lt;disk&gt; failed." in page.text
    assert "Audited 6 images" in site.get(find_link_url(page, "Try again")).text


def test_full_queue_refuses_new_jobs_until_its_jobs_are_idle(site, monkeypatch):
    is_released, run_audit = threading.Event(), pipeline.run_audit
    monkeypatch.setattr(pipeline, "run_audit", lambda *arguments: is_released.wait(60) and run_audit(*arguments))
    monkeypatch.setattr(jobs, "_MAX_UNFINISHED_JOBS", 2)
    monkeypatch.setattr(jobs, "_IDLE_TIMEOUT_SECONDS", 600)

    def request_audit(name):
        return site.run(site.datasette.client.get(f"/-/cbir/photos/audit?name={name}"))

    try:
        assert [request_audit(name).status_code for name in "01012"] == [200, 200, 200, 200, 503]
        assert site.get().status_code == 200
        monkeypatch.setattr(jobs, "_IDLE_TIMEOUT_SECONDS", 0)
        assert '<noscript><meta http-equiv="refresh"' in request_audit("2").text
        monkeypatch.setattr(jobs, "_IDLE_TIMEOUT_SECONDS", 600)
    finally:
        is_released.set()
    assert "Audited 2 images" in site.get("audit", name="2").text
    assert "Audited 3 images" in site.get("audit", name="1").text
