"""Renders matches as HTML, for display in a notebook."""

import base64
from collections.abc import Sequence
from html import escape

from sqlcbir.drawing.contact_sheets import DrawableResult, format_captions, format_match_title
from sqlcbir.store.database import Database
from sqlcbir.store.images import read_thumbnail

_MAX_FIGURE_COUNT = 100
_FIGURE_TEMPLATE = (
    '<figure style="width: 160px; margin: 0; font-size: 12px; overflow-wrap: anywhere">{image_tag}'
    "<figcaption><b>{title}</b> id {id}<br>{caption}</figcaption></figure>"
)
_IMAGE_TEMPLATE = (
    '<img src="data:image/jpeg;base64,{}" alt="" style="width: 160px; height: 120px; object-fit: contain">'
)


def render_matches_html(database: Database, matches: Sequence[DrawableResult]) -> str:
    """Return an HTML fragment with the thumbnail, score and caption of each of the first 100 `matches`."""
    displayed_matches, figures = matches[:_MAX_FIGURE_COUNT], []
    for match, caption in zip(displayed_matches, format_captions(displayed_matches), strict=True):
        thumbnail = read_thumbnail(database, match.id)
        image_tag = _IMAGE_TEMPLATE.format(base64.b64encode(thumbnail[0]).decode()) if thumbnail else ""
        figures.append(
            _FIGURE_TEMPLATE.format(
                image_tag=image_tag, title=format_match_title(match), id=match.id, caption=escape(caption)
            )
        )
    if len(matches) != len(displayed_matches) or not displayed_matches:
        figures.append(
            f"<p>and {len(matches) - len(displayed_matches):,} more</p>" if displayed_matches else "<p>No matches.</p>"
        )
    return f'<div style="display: flex; flex-wrap: wrap; gap: 12px">{"".join(figures)}</div>'
