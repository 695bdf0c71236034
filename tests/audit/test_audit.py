"""Tests of `Collection.audit` and `sqlcbir audit`, on a small data set with planted faults."""

import csv
import io
import json
import pickle
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import apsw
import numpy as np
import pytest
from PIL import Image, ImageFilter, ImageOps

import sqlcbir
from sqlcbir.audit.checks import CHECK_DESCRIPTIONS
from sqlcbir.audit.pipeline import AuditOptions, run_audit
from sqlcbir.drawing.audit_report import MAX_PAGE_FINDINGS, build_check_views, render_audit_fragment
from sqlcbir.errors import OptionError
from sqlcbir.search.feature_index import FeatureIndex
from sqlcbir.store.database import Database
from tests.support.synthetic_images import make_shapes_image, make_textured_image

SIZE = 300, 200
TINTS = {"red": (1.3, 0.6, 0.6), "green": (0.6, 1.3, 0.6), "blue": (0.6, 0.6, 1.3)}
EXPECTED_FINDINGS = {
    "unreadable": {"train/red/truncated.jpg"},
    "leak": {"test/red/identical.jpg", "test/green/cropped.jpg", "test/blue/mirrored.jpg"},
    "wrong_label": {"train/red/mislabeled.jpg"},
    "duplicate": {"train/red/smaller.jpg"},
    "blurry": {"train/green/blurry.jpg"},
    "dark": {"train/blue/dark.jpg"},
    "overexposed": {"train/green/clipped.jpg"},
    "low_information": {"train/blue/blank.jpg"},
    "odd_size": {"train/red/tiny.jpg"},
}


def make_photo(seed, label):
    pixels = np.asarray(make_textured_image(seed, SIZE)) * TINTS[label]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def save_photo(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=92)


@pytest.fixture(scope="module")
def _dataset_template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("audit")
    root = directory / "set"
    for label_index, label in enumerate(TINTS):
        for number in range(16):
            split = "test" if number >= 12 else "train"
            save_photo(make_photo(100 * label_index + number, label), root / split / label / f"{number}.jpg")
    planted_images = {
        "test/green/cropped.jpg": Image.open(root / "train/green/1.jpg").crop((30, 10, 280, 180)),
        "test/blue/mirrored.jpg": ImageOps.mirror(Image.open(root / "train/blue/1.jpg")),
        "train/red/smaller.jpg": Image.open(root / "train/red/1.jpg").resize((240, 160), Image.Resampling.LANCZOS),
        "train/red/mislabeled.jpg": make_photo(900, "blue"),
        "train/green/blurry.jpg": make_photo(901, "green").filter(ImageFilter.GaussianBlur(3)),
        "train/blue/dark.jpg": make_photo(902, "blue").point(lambda level: level // 4),
        "train/green/clipped.jpg": make_photo(903, "green").point(lambda level: level * 3),
        "train/blue/blank.jpg": Image.new("RGB", SIZE, "gray"),
        "train/red/tiny.jpg": make_photo(904, "red").resize((60, 40)),
        "train/green/foreign.jpg": make_shapes_image(3, SIZE),
    }
    for name, image in planted_images.items():
        save_photo(image, root / name)
    shutil.copy(root / "train/red/1.jpg", root / "test/red/identical.jpg")
    (root / "train/red/truncated.jpg").write_bytes((root / "train/red/2.jpg").read_bytes()[:3000])
    with closing(apsw.Connection(str(directory / "set.db"))) as connection:
        sqlcbir.Collection(connection).ingest(root, workers=1)
    return directory


@pytest.fixture
def dataset(_dataset_template, tmp_path, monkeypatch):
    """The working directory, with set.db and set/SPLIT/LABEL/NAME.jpg."""
    shutil.copytree(_dataset_template, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def connection(dataset):
    with closing(sqlite3.connect("set.db", autocommit=True)) as connection:
        yield connection


@pytest.fixture
def collection(connection):
    return sqlcbir.Collection(connection)


def get_paths(report, check):
    return {finding.path.removeprefix("set/") for finding in report if finding.check == check}


def test_finds_each_planted_fault_without_writing(dataset, connect):
    content = Path("set.db").read_bytes()
    report = sqlcbir.Collection(connect("set.db")).audit()
    assert {check: get_paths(report, check) for check in EXPECTED_FINDINGS} == EXPECTED_FINDINGS
    assert "train/green/foreign.jpg" in get_paths(report, "outlier")
    assert not any(Path(path).stem.isdigit() for path in get_paths(report, "outlier"))
    assert (report.checks, report.skipped, report.image_count) == (list(CHECK_DESCRIPTIONS), {}, 59)
    assert report == sorted(report, key=lambda finding: (report.checks.index(finding.check), -finding.score))
    assert Path("set.db").read_bytes() == content


def test_findings_name_training_image_and_suggested_label(collection):
    report = collection.audit(["leak", "duplicate", "wrong_label"])
    assert {Path(finding.path).stem: finding.related_path or finding.suggested_label for finding in report} == {
        "identical": "set/train/red/1.jpg",
        "cropped": "set/train/green/1.jpg",
        "mirrored": "set/train/blue/1.jpg",
        "smaller": "set/train/red/1.jpg",
        "mislabeled": "blue",
    }


def test_clean_set_has_no_findings(collection, run_cli):
    result = run_cli("audit", "set.db", "--where", "path GLOB '*[0-9].jpg'", "--report", "audit.html")
    assert (result.exit_code, result.stdout) == (0, "")
    assert "Audited 48 images: no problems found.\nSkipped unreadable: Only some images" in result.stderr
    assert "no problems found" in (page := Path("audit.html").read_text())
    assert "<img" not in page


def test_deleting_listed_copies_retains_one_of_each(collection, run_cli):
    """The best copy is in test/, and the one in train/ is duplicated with a wrong label."""
    photo = make_photo(950, "red")
    for name in "test/red/best.png", "test/red/best copy.png", "val/red/a.jpg", "train/blue/a.jpg", "train/red/b.jpg":
        save_photo(photo, Path("set", name))
    collection.ingest("set", workers=1)
    checks = "--check=duplicate", "--check=leak", "--check=wrong_label"
    for path in run_cli("audit", "set.db", *checks, "--paths").stdout.splitlines():
        Path(path).unlink()
    remaining = {str(path) for path in Path("set").rglob("*") if re.match(r"best|[ab]\.", path.name)}
    assert remaining == {"set/train/red/b.jpg"}
    assert Path("set/train/red/1.jpg").exists()
    collection.ingest("set", workers=1)
    assert collection.audit(["duplicate", "leak", "wrong_label"]) == []


def test_paths_omit_leak_whose_training_image_is_listed(collection, run_cli):
    for name in "train/blue/a.jpg", "test/red/a.jpg":
        save_photo(make_photo(950, "red"), Path("set", name))
    collection.ingest("set", workers=1)
    result = run_cli("audit", "set.db", "--check=leak", "--check=wrong_label", "--paths")
    assert [path for path in result.stdout.splitlines() if path.endswith("/a.jpg")] == ["set/train/blue/a.jpg"]
    assert "no other copy's file would remain: 1." in result.stderr


def test_paths_omit_leak_whose_training_image_is_a_link_to_it(collection, run_cli):
    Path("set/train/red/smaller.jpg").unlink()
    Path("set/train/red/1.jpg").unlink()
    Path("set/train/red/1.jpg").symlink_to("../../test/red/identical.jpg")
    assert "identical.jpg" not in run_cli("audit", "set.db", "--check=leak", "--paths").stdout


def test_paths_list_leak_between_links_to_one_file(collection, run_cli):
    save_photo(make_photo(950, "red"), Path("pool/a.jpg"))
    for split in "train", "test":
        Path("set", split, "red/a.jpg").symlink_to("../../../pool/a.jpg")
    collection.ingest("set", workers=1)
    assert "set/test/red/a.jpg" in run_cli("audit", "set.db", "--check=leak", "--paths").stdout.splitlines()


@pytest.mark.parametrize("change", ["repaired", "made readable"])
def test_paths_omit_failed_file_that_may_now_be_intact(connection, run_cli, change):
    if change == "repaired":
        save_photo(make_photo(951, "red"), Path("set/train/red/truncated.jpg"))
    else:
        connection.execute("UPDATE cbir_failures SET kind = 'unreadable'")
    result = run_cli("audit", "set.db", "--check=unreadable", "--paths")
    assert (result.stdout, "unreadable 1" in result.stderr) == ("", True)


def test_only_remaining_file_is_not_a_leak(collection):
    for name in "1.jpg", "smaller.jpg":
        Path("set/train/red", name).unlink()
    assert "test/red/identical.jpg" not in get_paths(collection.audit("leak"), "leak")


def test_output_formats_have_same_rows(dataset, run_cli, monkeypatch):
    monkeypatch.chdir("set")
    rows = json.loads(run_cli("audit", "../set.db", "--json").stdout)
    csv_rows = list(csv.DictReader(io.StringIO(run_cli("audit", "../set.db", "--csv").stdout)))
    assert [{name: value for name, value in row.items() if value} for row in csv_rows] == [
        {name: str(value) for name, value in row.items() if value is not None} for row in rows
    ]
    paths = list(dict.fromkeys(row["path"] for row in rows))
    assert run_cli("audit", "../set.db", "-0").stdout.split("\0") == [*paths, ""]
    assert all(Path(row.get("related_path", row["path"])).is_file() for row in rows)


def test_labels_and_splits_from_user_table(connection, collection):
    connection.executescript("""
        CREATE TABLE samples (id INTEGER PRIMARY KEY, file TEXT, class INTEGER, fold TEXT);
        INSERT INTO samples (file, class, fold) SELECT path, (path GLOB '*/red/*') + 2 * (path GLOB '*/blue/*'),
            iif(path GLOB '*/test/*', 'small', 'big') FROM cbir_images;
    """)
    collection.ingest("set", table="samples", column="file", workers=1)
    report = collection.audit(["wrong_label", "leak", "duplicate"], label="class", split="fold", table="samples")
    assert {check: get_paths(report, check) for check in report.checks} == {
        check: EXPECTED_FINDINGS[check] for check in report.checks
    }
    assert [(finding.label, finding.suggested_label) for finding in report if finding.label] == [(1, 2)]
    assert {finding.table for finding in report} == {"samples"}


@pytest.mark.parametrize(
    ("directory_sql", "reason"),
    [
        ("'photos/2019-0' || (id % 3 + 1)", "named after dates"),
        ("'DCIM/10' || (id % 3) || 'CANON'", "named after dates"),
        ("'photos'", "Fewer than two labels"),
        ("'shard' || (id % 3)", "no more alike"),
    ],
)
def test_directories_that_are_not_labels_are_skipped_with_reason(connection, collection, directory_sql, reason):
    connection.execute(f"UPDATE cbir_images SET path = {directory_sql} || '/' || id || '.jpg'")
    report = collection.audit(["wrong_label", "leak", "outlier"])
    assert report.checks == ["outlier"]
    assert reason in report.skipped["wrong_label"]
    assert "no splits" in report.skipped["leak"]


def test_image_ids_limit_findings_and_related_images(connection):
    rows = connection.execute(
        "SELECT id FROM cbir_images WHERE path NOT GLOB '*/green/1.jpg' AND path NOT GLOB '*/dark*'"
    )
    ids = np.array([image_id for (image_id,) in rows])
    report = run_audit(Database(connection), FeatureIndex(), AuditOptions(image_ids=ids, originals=False))
    assert {finding.id for finding in report} | {finding.related_id for finding in report} <= {*ids.tolist(), None}
    assert get_paths(report, "leak") == EXPECTED_FINDINGS["leak"] - {"test/green/cropped.jpg"}
    assert not get_paths(report, "unreadable")
    views = build_check_views(report, "/thumbnail/{}".format, "/image/{}".format, str.upper)
    leak = report[0]
    fragment = render_audit_fragment(report, views)
    assert f'<img src="/thumbnail/{leak.related_id}"' in fragment
    assert f'<a href="/image/{leak.id}">{leak.path.upper()}</a>' in fragment


def test_report_is_self_contained_escaped_and_bounded(connection, collection):
    text = '<script>alert("{{ 7 * 7 }}")</script>'
    collection.add({f"{text}{number}": Image.new("L", (64, 48), 100) for number in range(MAX_PAGE_FINDINGS + 5)})
    connection.execute("UPDATE cbir_failures SET error = ?", (text,))
    label = f"""iif(path GLOB '*/red/*', '{text}', iif(path GLOB '*/blue/*', 'blue', NULL))"""
    report = collection.audit(["low_information", "wrong_label", "unreadable"], label=label, report="audit.html")
    for page in Path("audit.html").read_text(), report._repr_html_():
        assert "<script" not in page
        assert "labelled &lt;script&gt;alert(&#34;{{ 7 * 7 }}" in page
        assert {url[:10] for url in re.findall(r'(?:src|href)="([^"]*)', page) if url[0] != "#"} == {"data:image"}
    assert Path("audit.html").read_text().count("<img") == MAX_PAGE_FINDINGS + report.counts["wrong_label"]


def test_report_replaces_only_an_earlier_report(collection):
    for _ in range(2):
        collection.audit("dark", report="audit.html")
    Path("index.html").write_text("<p>Mine</p>")
    for name, message in ("index.html", "not an audit's"), ("set.db", "End its name"), ("no/a.html", "no directory"):
        with pytest.raises(OptionError, match=message):
            collection.audit("dark", report=name)
    assert Path("index.html").read_text() == "<p>Mine</p>"


def test_result_pickles_and_loads_into_pandas(collection):
    report = collection.audit(["dark", "wrong_label"])
    copy = pickle.loads(pickle.dumps(report))
    assert (copy, copy.counts) == (report, {"wrong_label": 1, "dark": 1})
    frame = pytest.importorskip("pandas", reason="needs pandas").DataFrame(report)
    assert frame.set_index("check").loc["wrong_label", "suggested_label"] == "blue"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checks": "blury"}, "no check 'blury'. There are unreadable"),
        ({"checks": 3}, "no check 3"),
        ({"label": "unknown"}, "The label cannot be used: no such column"),
        ({"split": "unknown"}, "The split cannot be used: no such column"),
        ({"split": ["train"]}, "split as an SQL expression"),
        ({"weights": "nothing=1"}, "nothing"),
        ({"weights": "nothing=1", "checks": "dark"}, "nothing"),
    ],
)
def test_invalid_option_is_named(collection, options, message):
    with pytest.raises(OptionError, match=message):
        collection.audit(**options)


@pytest.mark.parametrize("image_count", [0, 1, 4, 12])
def test_few_images_without_thumbnails_or_sizes(connect, image_count):
    collection = sqlcbir.Collection(connect())
    collection.remove(id=collection.add({"removed": make_shapes_image(0)}))
    collection.add({f"{seed % 2}/{seed}": sqlcbir.features(make_shapes_image(seed)) for seed in range(image_count)})
    report = collection.audit()
    assert {*report.checks, *report.skipped} == CHECK_DESCRIPTIONS.keys()
    assert {"blurry", "odd_size", "leak"} <= report.skipped.keys()
    assert report.image_count == image_count


def test_missing_quality_rows_are_computed_from_thumbnails(connection, collection):
    select_sql, checks = "SELECT * FROM cbir_quality", ["blurry", "dark", "overexposed", "low_information"]
    stored = connection.execute(select_sql).fetchall()
    connection.execute("DELETE FROM cbir_quality")
    shutil.rmtree("set")
    report = collection.audit(checks)
    assert {check: get_paths(report, check) for check in checks} == {
        check: EXPECTED_FINDINGS[check] for check in checks
    }
    connection.execute("DELETE FROM cbir_directories")
    collection.ingest(workers=1)
    np.testing.assert_allclose(connection.execute(select_sql).fetchall(), stored, atol=0.08)


@pytest.mark.parametrize("version", [1, 2])
def test_older_format_is_audited_read_only(tmp_path, version):
    file = shutil.copy(Path(__file__).parent.parent / f"data/format-{version}.db", tmp_path)
    with closing(sqlite3.connect(f"file:{file}?mode=ro", uri=True)) as connection:
        report = sqlcbir.Collection(connection).audit(report=tmp_path / "audit.html")
    assert {"blurry", "dark", "duplicate", "outlier"} <= set(report.checks)


def test_frames_are_left_out_unless_requested_and_trashed_images_always(connection, collection, run_cli):
    (frame_id,) = connection.execute("SELECT id FROM cbir_images WHERE path GLOB '*/dark.jpg'").fetchone()
    connection.execute("INSERT INTO cbir_videos (id, path) VALUES (1, 'set/train/blue/dark.jpg')")
    connection.execute("INSERT INTO cbir_frames VALUES (?, 1, 0)", (frame_id,))
    (trashed_file,) = collection.trash_spares(kind="identical").files
    for video_frames in False, True:
        graph = dict(collection.neighbors(100, video_frames=video_frames))
        neighbor_ids = {match.id for matches in graph.values() for match in matches}
        assert neighbor_ids == graph.keys()
        assert (frame_id in graph, trashed_file.id in graph) == (video_frames, False)
        assert collection.evaluate(video_frames=video_frames)[0].queries == len(graph) == 57 + video_frames
        report = collection.audit("dark", video_frames=video_frames)
        assert (report.image_count, len(report)) == (len(graph), video_frames)
    assert run_cli("audit", "set.db", "--check=dark", "--video-frames", "--paths").stdout == ""
    for command in "neighbors", "evaluate":
        assert run_cli(command, "set.db", "--video-frames").stdout != run_cli(command, "set.db").stdout


def test_sheet_draws_ids_and_every_kind_of_result(collection, monkeypatch):
    def get_captions(results):
        drawn_tiles = []
        monkeypatch.setattr("sqlcbir.drawing.contact_sheets.draw_contact_sheet", drawn_tiles.extend)
        collection.sheet(results)
        return [Path(tile.caption).name for tile in drawn_tiles]

    assert isinstance(collection.sheet(collection.audit()), Image.Image)
    images = list(collection.list_images(limit=3))
    ids, names = [image.id for image in images], [Path(image.path).name for image in images]
    for results in images, ids, np.array(ids), iter(ids), [(image_id,) for image_id in ids], [{"id": ids}]:
        assert get_captions(results) == names
    assert get_captions(ids[0]) == names[:1]
    assert get_captions(np.array([np.nan, *ids])) == names
    assert get_captions(collection.audit("duplicate")) == ["smaller.jpg", "1.jpg"]
    assert len(get_captions(collection.neighbors(2, where="id < 3"))) == 6
    assert len(get_captions(collection.duplicates(kind="identical"))) == 2
    assert "1.jpg" in get_captions(collection.lookup_files("set/train/red/1.jpg"))
    assert (
        len(get_captions(collection.trash_spares(kind="identical"))) == len(get_captions(collection.list_trash())) == 1
    )
    assert len(get_captions(ids * 100)) == 200
    for results, message in ([999], "no image with id 999"), (["a.jpg"], "got 'a.jpg'"), (None, "got None"):
        with pytest.raises(OptionError, match=message):
            collection.sheet(results)
