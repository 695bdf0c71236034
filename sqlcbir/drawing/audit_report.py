"""Renders an audit as HTML: a fragment for a page or a notebook, or a self-contained file."""

import base64
import io
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import jinja2

from sqlcbir.audit.checks import CHECK_DESCRIPTIONS
from sqlcbir.audit.results import AuditFinding, AuditReport
from sqlcbir.drawing.captions import strip_common_directory
from sqlcbir.errors import ImageError
from sqlcbir.imaging.decode import read_image
from sqlcbir.results import format_record_caption
from sqlcbir.store.database import Database
from sqlcbir.store.images import read_thumbnail

# With pictures of about 8 KB, these keep a file under about 6 MB, and a notebook's output under 2 MB.
MAX_PAGE_FINDINGS, _MAX_NOTEBOOK_FINDINGS = 60, 16
_PICTURE_SIDE = 200
_PICTURE_QUALITY = 78


@dataclass(frozen=True)
class PictureView:
    """An image of a finding."""

    id: int | None
    caption: str
    image_url: str | None
    link_url: str | None


@dataclass(frozen=True)
class FindingView:
    """A finding with its picture, which is followed by that of the related image if there is one."""

    finding: AuditFinding
    pictures: list[PictureView]


@dataclass(frozen=True)
class CheckView:
    """The section of a check that ran. `findings` has the worst of its `count` findings."""

    name: str
    description: str
    count: int
    findings: list[FindingView]


def build_check_views(
    report: AuditReport,
    get_image_url: Callable[[int], str | None],
    get_link_url: Callable[[int], str | None] = lambda image_id: None,
    format_path: Callable[[str], str] | None = None,
    max_findings: int = MAX_PAGE_FINDINGS,
) -> list[CheckView]:
    """Return a view of each check of `report`, with up to `max_findings` findings.

    `get_image_url` and `get_link_url` map an image id to the URL of its picture and of its page. `format_path` maps a
    stored path to a caption; by default, the directories that all displayed paths have in common are removed.
    """
    displayed = {
        check: [finding for finding in report if finding.check == check][:max_findings] for check in report.checks
    }
    paths = [
        path
        for findings in displayed.values()
        for finding in findings
        for path in (finding.path, finding.related_path)
        if path is not None
    ]
    captions = dict(zip(paths, map(format_path, paths) if format_path else strip_common_directory(paths), strict=True))

    def make_picture(image_id: int | None, caption: str) -> PictureView:
        if image_id is None:
            return PictureView(None, caption, None, None)
        return PictureView(image_id, caption, get_image_url(image_id), get_link_url(image_id))

    def make_view(finding: AuditFinding) -> FindingView:
        caption = finding.table and format_record_caption(finding.table, finding.key, finding.title)
        pictures = [make_picture(finding.id, caption or captions[finding.path])]
        if finding.related_path is not None:
            pictures.append(make_picture(finding.related_id, captions[finding.related_path]))
        return FindingView(finding, pictures)

    return [
        CheckView(check, CHECK_DESCRIPTIONS[check], count, list(map(make_view, displayed[check])))
        for check, count in report.counts.items()
    ]


def render_audit_fragment(report: AuditReport, checks: list[CheckView]) -> str:
    """Return an HTML fragment of `report`, with the sections `checks`. Its styles apply only within it."""
    return _get_environment().get_template("audit_fragment.html").render(report=report, checks=checks)


def render_audit_notebook(database: Database, report: AuditReport) -> str:
    """Return an HTML fragment with the first findings of each check in `report`, and their embedded pictures."""
    checks = build_check_views(report, partial(_encode_picture, database), max_findings=_MAX_NOTEBOOK_FINDINGS)
    return render_audit_fragment(report, checks)


def save_audit_report(database: Database, report: AuditReport, path: str | Path) -> None:
    """Write `report` to `path`, as an HTML file with embedded pictures. Call `check_report_path` first."""
    checks = build_check_views(report, partial(_encode_picture, database))
    page = _get_environment().get_template("audit_page.html").render(report=report, checks=checks)
    Path(path).write_text(page, "utf-8", "backslashreplace")
    logging.getLogger("sqlcbir").info("Saved %s", path)


@cache
def _get_environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)


def _encode_picture(database: Database, image_id: int) -> str | None:
    """Return the reduced thumbnail of `image_id` as a data URL, or None if it has no valid thumbnail."""
    with suppress(ImageError):
        if thumbnail := read_thumbnail(database, image_id):
            image, jpeg = read_image(thumbnail[0], lambda image: image.convert("RGB")), io.BytesIO()
            image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
            image.save(jpeg, "JPEG", quality=_PICTURE_QUALITY)
            return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
    return None
