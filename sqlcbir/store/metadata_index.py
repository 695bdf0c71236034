"""Maintains and queries `cbir_metadata_fts`, the full-text index of paths and metadata.

Indexed text and typed text pass through the same `_tokenize`, because FTS5's own tokenizer folds only Latin accents and
splits only at spaces and punctuation. Triggers queue changed images in `cbir_unindexed`, since they may not write to a
virtual table where `trusted_schema` is off.
"""

import json
import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from sqlcbir.metadata.privacy import BASE_LETTERS, PrivateNames
from sqlcbir.store.database import MIN_ROW_ID, Database
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import fetch_compatible_rows

# Combining accents, Hebrew points, Arabic vowel signs, and variation selectors.
_IGNORED_MARKS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05bf-\u05c7\u064b-\u065f\u0670\ufe00-\ufe0f]")
# Scripts that put no space between words, or attach particles to them: Thai, Lao, Tibetan, Burmese, Khmer, and CJK.
_UNSPACED_SCRIPTS = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3005-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff]"
)
# A token between two keywords, so that no phrase spans both.
_VALUE_SEPARATOR = " ¦ "


class _IndexEntry(NamedTuple):
    """The columns of the index, each as tokens that are separated by single spaces."""

    path: str
    title: str
    caption: str
    keywords: str
    people: str
    places: str


_PUBLIC_COLUMNS = _IndexEntry._fields[:4]


def build_match_expression(text: str, include_private: bool) -> str:
    """Return the FTS5 expression that requires every word of `text`, in which quotes and operators are plain text.

    `include_private` makes people and places count. A `text` without words matches nothing. The index's entries for
    the images in `cbir_unindexed` are stale; `find_matching_ids` allows for that.
    """
    expression = " AND ".join(f'"{phrase}"' for phrase in _split_phrases(text)) or '""'
    return expression if include_private else f"{{{' '.join(_PUBLIC_COLUMNS)}}}: ({expression})"


def find_matching_ids(database: Database, text: str, include_private: bool) -> list[int]:
    """Return the ids of the images that match `build_match_expression(text, include_private)`, in any order.

    It only reads, and is exact even if another client has changed rows since the index was updated.
    """
    phrases = [f" {phrase} " for phrase in _split_phrases(text)]
    with database.snapshot():
        expression = build_match_expression(text, include_private)
        rows = fetch_compatible_rows(database, load_query("metadata_index", "select_matching_ids"), (expression,))
        if not rows or not phrases:
            return []
        matching_ids: list[int] = json.loads(rows[0][0])
        for page in database.iter_pages(load_query("metadata_index", "select_unindexed_ids"), MIN_ROW_ID):
            for image_id, entry in _build_entries(database, [image_id for (image_id,) in page]).items():
                tokens = f" {_VALUE_SEPARATOR.join(entry if include_private else entry[: len(_PUBLIC_COLUMNS)])} "
                if all(phrase in tokens for phrase in phrases):
                    matching_ids.append(image_id)
    return matching_ids


def update_index(database: Database) -> None:
    """Replace the entries of the images in `cbir_unindexed`, and empty that queue."""
    mark_private_keywords(database)
    for page in database.iter_pages(load_query("metadata_index", "select_unindexed_ids"), MIN_ROW_ID):
        ids = [image_id for (image_id,) in page]
        with database.transaction():
            database.execute(load_query("metadata_index", "delete_entries"), (json.dumps(ids),))
            database.execute_many(
                load_query("metadata_index", "insert_entry"),
                [(image_id, *entry) for image_id, entry in _build_entries(database, ids).items()],
            )
            database.execute(load_query("metadata_index", "dequeue_images"), (json.dumps(ids),))


def mark_private_keywords(database: Database) -> None:
    """Set `is_private` on each keyword that names a person or a place of any image, if the queue has names."""
    if not database.fetch_value(load_query("metadata", "has_unindexed_names")):
        return
    if not (keywords := _fetch_texts(database, load_query("metadata", "select_public_keywords"))):
        return
    if private_keywords := list(filter(read_private_names(database).includes_keyword, keywords)):
        with database.transaction():
            database.execute_many(
                load_query("metadata", "mark_keyword_private_everywhere"), [(text,) for text in private_keywords]
            )


def read_private_names(database: Database) -> PrivateNames:
    """Return the people and the place names of all images."""
    return PrivateNames(
        _fetch_texts(database, load_query("metadata", "select_people")),
        _fetch_texts(database, load_query("metadata", "select_place_names")),
    )


def _fetch_texts(database: Database, sql: str) -> list[str]:
    return [text for (text,) in database.fetch_rows(sql)]


def _build_entries(database: Database, ids: Sequence[int]) -> dict[int, _IndexEntry]:
    """Return the current entry of each image of `ids` that exists."""
    params = (json.dumps(ids),)
    keywords: dict[tuple[int, str], list[str]] = {}
    for image_id, kind, keyword, is_private in database.fetch_rows(
        load_query("metadata_index", "select_keywords"), params
    ):
        column = "people" if kind == "person" else "places" if is_private else "keywords"
        keywords.setdefault((image_id, column), []).append(keyword)
    return {
        image_id: _IndexEntry(
            *(_tokenize(text or "") for text in (path, title, caption)),
            *(
                _VALUE_SEPARATOR.join(_tokenize(text) for text in keywords.get((image_id, column), []) + names if text)
                for column, names in (("keywords", []), ("people", []), ("places", place_names))
            ),
        )
        for image_id, path, title, caption, *place_names in database.fetch_rows(
            load_query("metadata_index", "select_texts"), params
        )
    }


def _split_phrases(text: str) -> list[str]:
    """Return the distinct words of `text`, each tokenized. A word such as "IMG_0042" or "東京" has several tokens."""
    return list(dict.fromkeys(filter(None, map(_tokenize, re.split(r"[\s,;、，；]", text)))))


def _tokenize(text: str) -> str:
    """Return the tokens of `text`, without case and accents, separated by single spaces."""
    if text.isascii():
        return " ".join(re.findall("[a-z0-9]+", text.lower()))
    folded = _IGNORED_MARKS.sub("", unicodedata.normalize("NFKD", text).casefold()).translate(BASE_LETTERS)
    return " ".join("".join(map(_delimit_character, unicodedata.normalize("NFC", folded))).split())


@cache
def _delimit_character(character: str) -> str:
    """Return `character` if it is part of a word, padded with spaces if it is a token of its own, or else a space."""
    category = unicodedata.category(character)
    if category[0] not in "LMN" and category != "So":
        return " "
    return f" {character} " if category == "So" or _UNSPACED_SCRIPTS.match(character) else character
