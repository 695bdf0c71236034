"""A search request with all its options parsed and validated."""

import reprlib
from collections.abc import Mapping, Set
from typing import Any, cast

from sqlcbir.errors import OptionError
from sqlcbir.scoring.weights import WeightsLike, parse_weights
from sqlcbir.search.query.methods import METHODS
from sqlcbir.search.query.options import (
    COLOR,
    CROP,
    GROUP_BY,
    ID,
    KEY,
    METHOD,
    OPTIONS,
    PARAMS,
    QUERY,
    SKETCH,
    TEXT,
    UNLIKE,
    UNLIKE_ID,
    UNLIKE_KEY,
    VECTORS,
    WEIGHTS,
    WHERE,
    K,
    SearchOption,
)
from sqlcbir.validation import parse_integer

# Limits the cost: each example is compared with every image. Manual feedback never reaches this count.
MAX_EXAMPLES = 1000
# A search needs at least one of these.
QUERY_INPUT_OPTIONS: list[SearchOption[Any]] = [QUERY, ID, KEY, TEXT, COLOR, SKETCH, VECTORS]


class SearchRequest:
    """The validated `raw_options`, in which None means unspecified. `request[K]` returns the value of option K.

    With `is_batch`, the request has no query: the caller ranks once for each of many stored images, and k is positive.
    """

    def __init__(self, raw_options: Mapping[str, object], *, is_batch: bool = False) -> None:
        if is_batch:
            parse_integer(raw_options[K.name], K.name, 1)
        self._values = {name: OPTIONS[name].parse(value) for name, value in raw_options.items() if value is not None}
        if self[METHOD] not in METHODS:
            raise OptionError(f"Expected one of {', '.join(METHODS)} for the method, got {reprlib.repr(self[METHOD])}.")
        self.method = METHODS[self[METHOD]]
        # Both lists hold images, features blobs and ids. A final KEY placeholder is replaced with ids by
        # `bind_to_tables`.
        self.positive_examples: list[Any] = self[QUERY] + self[ID] + [KEY] * bool(self[KEY])
        self.negative_examples: list[Any] = self[UNLIKE] + self[UNLIKE_ID] + [KEY] * bool(self[UNLIKE_KEY])
        self.has_image = is_batch or bool(self.positive_examples)
        """Whether the ranker receives a positive example."""
        self.condition = self[WHERE]
        self.full_scan_condition: str | None = None
        """An equivalent of `condition` that is faster in a full scan. Set only if it uses no column of cbir_images."""
        self.from_clause = "cbir_images"
        """The relation on which the condition runs. A link table also has the ids, and is much faster to read."""
        self.group_expression = self[GROUP_BY]
        self.groups_by_video = False
        """Whether each video is a group if there is no `group_expression`. It is set only if there are frames."""
        self.stale_ids: set[int] = set()
        """The ids to exclude because their linked table rows no longer hold those images."""
        self._validate()

    def __getitem__[Value](self, option: SearchOption[Value]) -> Value:
        return cast(Value, self._values.get(option.name, option.default))

    @property
    def named_params(self) -> Mapping[str, Any]:
        """The parameters of any expression other than `where`, which alone takes positional ones."""
        params = self[PARAMS]
        return params if isinstance(params, Mapping) else {}

    def _validate(self) -> None:
        """Raise OptionError if the query is empty, or if its options conflict with each other or with the method."""
        has_query = self[SKETCH] is not None or any(self._values.get(option.name) for option in QUERY_INPUT_OPTIONS)
        if not (self.has_image or has_query):
            raise OptionError("There is nothing to search by. Give an image, the id of a stored one, words or colours.")
        if len(self.positive_examples) + len(self.negative_examples) > MAX_EXAMPLES:
            raise OptionError(f"A search takes at most {MAX_EXAMPLES:,} liked and disliked examples.")
        if self[CROP] and not self.has_image:
            raise OptionError("There is no image to crop. Give one, or leave out the crop.")
        method = self.method
        for name, value in self._values.items():
            option = OPTIONS[name]
            if not (option.is_common or name in method.supported_options or _is_default(value, option)):
                sentences = f"The {method.name} method does not take {name}.", method.unsupported_option_reason
                raise OptionError(f"{' '.join(filter(None, sentences))} Leave it out, or change the method.")
        if len(self.positive_examples) > 1 and not method.takes_feedback:
            raise OptionError(f"The {method.name} method takes one image. Use blend for several.")
        if self[WEIGHTS] is not None and not (self.has_image or self.negative_examples):
            names = {option.name for option in (TEXT, COLOR, VECTORS) if self._values.get(option.name)}
            if not are_weights_used(self[WEIGHTS], names | (self._values.keys() & {SKETCH.name})):
                raise OptionError(
                    f"The weights {reprlib.repr(self[WEIGHTS])} have no effect without an example image. Leave them "
                    "out, or add an image or an id. Colours take shares, as in 'red:60,white:20', and words beside "
                    "colours or a sketch take a weight, as in text=3,color=1."
                )


def are_weights_used(weights: WeightsLike, option_names: Set[str]) -> bool:
    """Return True if `weights` can affect a search that has no example image and sets the options `option_names`."""
    if VECTORS.name in option_names:
        return True
    has_text_and_colors = TEXT.name in option_names and not option_names.isdisjoint({COLOR.name, SKETCH.name})
    return has_text_and_colors and TEXT.name in parse_weights(weights).to_dict()


def _is_default(value: object, option: SearchOption[Any]) -> bool:
    """Return True if `value` is the default of `option`. The type check avoids an elementwise array comparison."""
    return type(value) is type(option.default) and bool(value == option.default)
