"""Cursor pagination. A cursor identifies the preceding item, so changes elsewhere in the list do not shift a page."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

from datasette_sqlcbir.gallery.sort_index import make_natural_sort_key
from datasette_sqlcbir.web.request_context import RequestContext
from sqlcbir.store.database import Database
from sqlcbir.store.display_paths import read_display_path_mapper
from sqlcbir.store.images import read_paths
from sqlcbir.validation import parse_integer


@dataclass(frozen=True)
class CursorPage:
    """One page of a list: the `indexes` of its items, the list's length in `count`, and its 1-based `number`."""

    indexes: range
    count: int
    number: int
    cursors: dict[int, str | None]
    """The `after` argument of each linked page, by page number. It is None for the first page."""

    def get_link_args(self, number: int) -> dict[str, str | None]:
        """Return the URL arguments of the linked page `number`. The previous page ends where this one starts."""
        return {"until": self.cursors[self.number]} if number == self.number - 1 else {"after": self.cursors[number]}


def find_page(
    context: RequestContext,
    count: int,
    page_size: int,
    get_cursor: Callable[[int], str],
    make_cursor_predicate: Callable[[int, str], Callable[[int], bool]],
    default_index: int = 0,
) -> CursorPage:
    """Return the page that `after`, `until` or `page` selects, or else the one that contains `default_index`.

    `count` is the length of the list. `get_cursor(index)` returns an item's cursor, as "ID:text".
    `make_cursor_predicate(id, text)` returns a function that is true for the indexes after that cursor.
    A page that ends at the cursor `until` is shorter than `page_size` if it is the first, so that it repeats no item.
    """

    def find_index_after(arg_name: str) -> int:
        image_id, _, text = context.request.args[arg_name].partition(":")
        is_after = make_cursor_predicate(parse_integer(image_id, f"the id in {arg_name}", 0), text)
        return bisect_left(range(count), True, key=is_after)

    # `start` is negative for a short first page, which keeps the later pages aligned with its end.
    if context.get_arg("until"):
        start = (find_index_after("until") or page_size) - page_size
    elif context.get_arg("after"):
        start = find_index_after("after")
    else:
        start = (parse_integer(context.get_arg("page") or default_index // page_size + 1, "page", 1) - 1) * page_size
    if start >= count:
        start = max(0, count - 1) // page_size * page_size
    number = math.ceil(start / page_size) + 1
    last_number = number + max(0, count - start - 1) // page_size
    linked_numbers = sorted({1, last_number, *range(max(1, number - 2), min(last_number, number + 2) + 1)})
    starts = {linked_number: start + (linked_number - number) * page_size for linked_number in linked_numbers}
    cursors = {
        linked_number: get_cursor(first_index - 1) if first_index > 0 else None
        for linked_number, first_index in starts.items()
    }
    return CursorPage(range(max(0, start), min(count, start + page_size)), count, number, cursors)


def resolve_cursor_sort_key(database: Database, image_id: int, display_path: str) -> tuple[str, str]:
    """Return the path sort key of a cursor. Use `display_path` if the image has since been pruned or renamed."""
    stored_path = str(read_paths(database, [image_id]).get(image_id, ""))
    if not f"/{stored_path}".endswith(f"/{display_path}"):
        stored_path = read_display_path_mapper(database).to_stored_directory(display_path).removesuffix("/")
    return make_natural_sort_key(stored_path)
