"""Counts images by camera, rating and place, from an in-memory index, since a GROUP BY per page would be too slow."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from datasette_sqlcbir.database import DatabaseCache
from datasette_sqlcbir.gallery.sort_index import make_natural_sort_key
from sqlcbir.arrays import BoolArray, Int64Array
from sqlcbir.store.database import Database, Row
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import fetch_compatible_rows

FACET_NAMES = ("camera", "rating", "place")
_MAX_CHOICES = 300


class FacetChoice(NamedTuple):
    """A value of a facet's URL argument, and the number of images that it selects."""

    value: str
    image_count: int


@dataclass(frozen=True)
class Facet:
    """The pairs of a value and an image that it selects. An image has several places, and several minimum ratings."""

    values: list[str]
    """The distinct values, in natural sort order."""
    value_indexes: Int64Array
    image_ids: Int64Array

    def select_ids(self, value: str) -> Int64Array:
        """Return the ids of the images that `value` selects."""
        value_index = self.values.index(value) if value in self.values else -1
        mask: BoolArray = self.value_indexes == value_index
        return self.image_ids[mask]

    def list_choices(self, ids: Int64Array) -> list[FacetChoice]:
        """Return the `_MAX_CHOICES` values that select most of `ids`, in sort order. Omit those that select none."""
        counts = np.bincount(self.value_indexes[np.isin(self.image_ids, ids)], minlength=len(self.values))
        indexes = np.sort(np.argsort(-counts, kind="stable")[:_MAX_CHOICES])
        return [FacetChoice(self.values[index], counts.item(index)) for index in indexes.tolist() if counts[index]]


def count_facets(
    facets: Mapping[str, Facet], ids: Int64Array, selection: Mapping[str, str]
) -> dict[str, list[FacetChoice]]:
    """Return each facet's choices among `ids`, restricted by the values of the other facets in `selection`."""
    masks: dict[str, BoolArray] = {
        name: np.isin(ids, facet.select_ids(selection[name])) for name, facet in facets.items() if name in selection
    }
    choices = {}
    for name, facet in facets.items():
        other_masks = [mask for other_name, mask in masks.items() if other_name != name]
        choices[name] = facet.list_choices(ids[np.logical_and.reduce(other_masks)] if other_masks else ids)
    return choices


def _build_facets(database: Database) -> dict[str, Facet]:
    return {
        "camera": _build_facet(fetch_compatible_rows(database, load_query("datasette", "select_camera_ids"))),
        "rating": _build_facet(fetch_compatible_rows(database, load_query("datasette", "select_rating_ids"))),
        "place": _build_facet(fetch_compatible_rows(database, load_query("datasette", "select_place_ids"))),
    }


def _build_facet(rows: list[Row]) -> Facet:
    """Build a facet from `rows`, each of which has a value and its comma-separated image ids."""
    rows.sort(key=lambda row: make_natural_sort_key(row[0]))
    id_arrays = [np.fromstring(id_list, np.int64, sep=",") for _, id_list in rows]
    return Facet(
        [value for value, _ in rows],
        np.repeat(np.arange(len(rows)), [len(ids) for ids in id_arrays]),
        np.concatenate([np.empty(0, np.int64), *id_arrays]),
    )


read_facets = DatabaseCache(_build_facets).read
