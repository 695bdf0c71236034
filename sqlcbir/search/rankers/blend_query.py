"""The components of a `blend` query and their weights."""

from sqlcbir.descriptors.channels.registry import CHANNEL_NAMES, CustomChannel
from sqlcbir.descriptors.serialization import blob
from sqlcbir.descriptors.serialization.quantization import quantize_vectors, validate_vectors
from sqlcbir.descriptors.serialization.sections import update_sections
from sqlcbir.errors import OptionError
from sqlcbir.models.registry import TEXT_CHANNEL
from sqlcbir.scoring.color.sketch import SketchQuery
from sqlcbir.scoring.weights import ChannelWeights, normalize_weights, parse_weights
from sqlcbir.search.query import options
from sqlcbir.search.query.request import SearchRequest
from sqlcbir.search.stored_channels import get_optional_channel
from sqlcbir.store.database import Database


class BlendQuery:
    """The examples, text, colors and sketch of `request`.

    These components have equal weights, unless the request's weights specify the text's weight as "text".
    """

    def __init__(self, database: Database, request: SearchRequest) -> None:
        self.text, self.negative_text = request[options.TEXT], request[options.UNLIKE_TEXT]
        self.colors = request[options.COLOR]
        self.sketch = None if (sketch_source := request[options.SKETCH]) is None else SketchQuery(sketch_source)
        self._sections = {
            name: _encode_section(database, name, vector) for name, vector in request[options.VECTORS].items()
        }
        has_positive_examples = request.has_image or bool(self._sections)

        # The channel weights for comparing examples.
        self.weights = self._resolve_weights(request)
        non_text_component_count = has_positive_examples + bool(self.colors) + bool(self.sketch)
        self.text_weight = 1 / (1 + non_text_component_count) if self.text else 0.0
        if self.text and TEXT_CHANNEL.name in (named_weights := self.weights.to_dict()):
            text_weight = named_weights.pop(TEXT_CHANNEL.name)
            self.text_weight = text_weight if non_text_component_count else 1.0
            self.weights = normalize_weights(named_weights) if any(named_weights.values()) else parse_weights(None)
        self.component_weight = (1 - self.text_weight) / max(non_text_component_count, 1)

        channels = [(get_optional_channel(database, name), weight) for name, weight in self.weights.optional]
        # The optional channels on which the examples are compared.
        self.channels = [
            channel for channel, weight in channels if weight and (has_positive_examples or request.negative_examples)
        ]

    def attach_vectors(self, positive_examples: list[bytes]) -> list[bytes]:
        """Return `positive_examples` with the query's custom vectors added to the first blob, or to a blank one."""
        if not self._sections:
            return positive_examples
        first, *remaining = positive_examples or [blob.join_parts(bytes(blob.SLOT_SLICE.start - blob.HEADER.size), b"")]
        return [update_sections(first, self._sections), *remaining]

    def _resolve_weights(self, request: SearchRequest) -> ChannelWeights:
        """Return the channel weights of `request`, checked against its custom vectors."""
        weights, vector_names = parse_weights(request[options.WEIGHTS]), self._sections.keys()
        if vector_names and request[options.WEIGHTS] is None:
            return normalize_weights(
                (weights.to_dict() if request.has_image else {}) | dict.fromkeys(vector_names, 1 / len(vector_names))
            )
        named_weights = weights.to_dict()
        if unweighted_names := vector_names - named_weights.keys():
            raise OptionError(f"The vector for {min(unweighted_names)} has no weight. Add that channel to the weights.")
        image_channel_names = (
            {name for name, weight in named_weights.items() if weight}
            - vector_names
            - ({TEXT_CHANNEL.name} if self.text else set())
        )
        if vector_names and image_channel_names and not request.has_image:
            raise OptionError(
                f"The weights name {min(image_channel_names)}, but the query has only vectors. "
                "Give an image or an id too."
            )
        return weights


def _encode_section(database: Database, name: str, vector: object) -> bytes:
    """Validate `vector`, and encode it as a blob section of the custom channel `name`."""
    channel = None if name in CHANNEL_NAMES else get_optional_channel(database, name)
    if not isinstance(channel, CustomChannel):
        raise OptionError(f"A query accepts vectors only for your own channels. For {name}, give an image or an id.")
    vectors = validate_vectors(vector, f"the vector of {name}", allow_1d=True)
    if vectors.shape != (1, channel.dimension):
        raise OptionError(
            f"Expected one vector of {channel.dimension:,} values for {name}, got the shape {vectors.shape}."
        )
    return channel.tag + quantize_vectors(vectors, channel).tobytes()
