"""The ranker of the `blend` method: runs its kernels over the in-memory chunks."""

from typing import Any

import numpy as np

from sqlcbir.arrays import Float64Array, IndexArray, Int64Array
from sqlcbir.descriptors.channels.registry import Channel
from sqlcbir.descriptors.serialization import blob
from sqlcbir.descriptors.serialization.sections import format_array_names, stack_sections
from sqlcbir.models.registry import TEXT_CHANNEL, ModelChannel
from sqlcbir.scoring import blend
from sqlcbir.scoring.channel_validation import make_model_mismatch_error
from sqlcbir.scoring.color.palette import compute_palette_similarities
from sqlcbir.scoring.feedback import compute_feedback_scores
from sqlcbir.scoring.text import compute_text_similarities, encode_text_query, rescale_color_similarities
from sqlcbir.scoring.top_k import TopK
from sqlcbir.scoring.weights import ChannelWeights
from sqlcbir.search.feature_index import FeatureChunk
from sqlcbir.search.filter import ImageFilter
from sqlcbir.search.grouping import ImageGrouping
from sqlcbir.search.query.options import ANY_ORIENTATION, EXPLAIN, MIN_SCORE
from sqlcbir.search.rankers.base import Ranker, ResultColumns
from sqlcbir.search.rankers.blend_query import BlendQuery
from sqlcbir.search.scan import Ranking, find_top_k, make_pruned_scorer, resolve_rows
from sqlcbir.search.stored_channels import find_ids_missing_channel, require_channel

_, _TEXT_ARRAY_NAME = format_array_names(TEXT_CHANNEL.name, TEXT_CHANNEL.size)


class BlendRanker(Ranker):
    """Ranks by a weighted sum of similarities to the query's examples, text, colors and sketch."""

    def prepare(self) -> None:
        query = self.query = BlendQuery(self.database, self.request)
        self.model_channels = [channel for channel in query.channels if isinstance(channel, ModelChannel)]
        required_channels = [*query.channels, TEXT_CHANNEL] if query.text or query.negative_text else query.channels
        required_arrays = {
            name for channel in required_channels for name in format_array_names(channel.name, channel.size)
        }
        if (self.request.has_image or self.request.negative_examples) and any(query.weights.built_in):
            required_arrays.add("channels")
        if query.colors:
            required_arrays.add("palette")
        if query.sketch:
            required_arrays |= {"channels", "palette"}
        self.array_names = {"ids", *required_arrays}
        self.chunks = self.index.load_chunks(self.database, self.array_names)
        # Check before the examples and the text are encoded, to avoid loading a model for a search that must fail.
        for channel in required_channels:
            require_channel(self.chunks, channel)
        self._text_query, self._negative_text_query = (
            encode_text_query(text, self.models) if text else None for text in (query.text, query.negative_text)
        )

    def rank(
        self, positive_examples: list[bytes], negative_examples: list[bytes], result_slice: slice
    ) -> ResultColumns:
        positive_examples = self.query.attach_vectors(positive_examples)
        ids, scores = self.find_top_matches(
            positive_examples, negative_examples, result_slice.stop, self.request[MIN_SCORE], self.grouping
        )
        return {
            "id": ids[result_slice],
            "score": scores[result_slice],
            **self.build_explanation_columns(ids[result_slice], positive_examples, self.query.weights),
        }

    def find_top_matches(
        self,
        positive_examples: list[bytes],
        negative_examples: list[bytes],
        k: int,
        min_score: float,
        grouping: ImageGrouping | None = None,
    ) -> Ranking:
        """Return the ids and scores of the top `k` images that reach `min_score`. The examples are features blobs."""
        query, examples = self.query, self.make_example_set(positive_examples + negative_examples, self.query.weights)
        tags = {channel: examples.tags[channel.name] for channel in query.channels} if examples else {}
        if text_query := self._text_query or self._negative_text_query:
            tags = {TEXT_CHANNEL: text_query.tag} | tags
            if not tags[TEXT_CHANNEL].endswith(text_query.tag):
                raise make_model_mismatch_error(TEXT_CHANNEL.name)

        def score_chunk(chunk: FeatureChunk, rows: IndexArray | None, top_k: TopK) -> None:
            rows = resolve_rows(rows, chunk)
            top_k.push_candidates(
                chunk["ids"], rows, self.compute_scores(chunk, rows, examples, len(positive_examples))
            )

        single_example = (
            examples
            if len(positive_examples) == 1 and not (negative_examples or query.colors or query.sketch or text_query)
            else None
        )
        scorer = make_pruned_scorer(self.index, self.chunks, single_example) if single_example else score_chunk
        return find_top_k(self.chunks, scorer, k, min_score, self.select_eligible_images(tags), grouping)

    def make_example_set(self, features: list[bytes], weights: ChannelWeights) -> blend.ExampleSet | None:
        """Return the `ExampleSet` of the `features` blobs under `weights`, or None if there are no blobs."""
        return blend.ExampleSet(features, weights, self.request[ANY_ORIENTATION]) if features else None

    def select_eligible_images(self, tags: dict[Channel, bytes]) -> ImageFilter | Int64Array | None:
        """Return the images that pass the filter and have each channel in `tags` with its tag, and update `left_out`.

        A tag identifies the model that computed the channel. The result is sorted ids, or `self.image_filter` itself
        if no image is missing a channel.
        """
        missing_ids = {
            channel.name: find_ids_missing_channel(self.chunks, channel, tag) for channel, tag in tags.items()
        }
        if not any(map(len, missing_ids.values())):
            return self.image_filter
        filtered_ids = (
            self.image_filter.get_matching_ids()
            if self.image_filter
            else np.concatenate([chunk["ids"] for chunk in self.chunks])
        )
        missing_masks = {name: np.isin(filtered_ids, ids) for name, ids in missing_ids.items()}
        self.left_out = {name: count for name, mask in missing_masks.items() if (count := int(mask.sum()))}
        return np.asarray(filtered_ids[~np.any(list(missing_masks.values()), axis=0)])

    def compute_scores(
        self, arrays: FeatureChunk, rows: IndexArray, examples: blend.ExampleSet | None, positive_count: int
    ) -> Float64Array:
        """Return the score of each of `rows` of `arrays`. The first `positive_count` of `examples` are positive."""
        distances = examples.compute_distances(arrays, rows)[0] if examples else np.empty((0, len(rows)))
        negative_distances = distances[positive_count:]
        if self._negative_text_query:
            negative_distances = np.vstack(
                [
                    negative_distances,
                    1
                    - compute_text_similarities(
                        arrays[_TEXT_ARRAY_NAME], rows, *self._negative_text_query.kernel_arguments
                    ),
                ]
            )
        return compute_feedback_scores(
            distances[:positive_count], negative_distances, list(self._compute_components(arrays, rows).values())
        )

    def _compute_components(self, arrays: FeatureChunk, rows: IndexArray) -> dict[str, tuple[float, Float64Array]]:
        """Map each of "palette", "sketch" and "text" in the query to its weight and the similarities of `rows`."""
        query, components = self.query, {}
        if query.colors:
            palettes = arrays["palette"]
            if len(rows) != len(palettes):  # `rows` is sorted, so otherwise it selects every row in order.
                palettes = palettes[rows]
                palettes.flags.writeable = False  # A writable array would recompile the kernel.
            similarities = compute_palette_similarities(palettes, query.colors)
            components["palette"] = (
                query.component_weight,
                rescale_color_similarities(similarities) if self._text_query else similarities,
            )
        if query.sketch:
            components["sketch"] = (
                query.component_weight,
                query.sketch.compute_similarities(arrays["channels"], arrays["palette"], rows),
            )
        if self._text_query:
            components[TEXT_CHANNEL.name] = (
                query.text_weight,
                compute_text_similarities(arrays[_TEXT_ARRAY_NAME], rows, *self._text_query.kernel_arguments),
            )
        return components

    def build_explanation_columns(
        self, ids: Int64Array, positive_examples: list[bytes], weights: ChannelWeights
    ) -> ResultColumns:
        """Return the "orientation" and "channels" columns for `ids`, where the request asks for them."""
        explain, any_orientation = self.request[EXPLAIN], self.request[ANY_ORIENTATION]
        if not (len(ids) and (explain or (any_orientation and positive_examples))):
            return {}
        feature_blobs, columns = self.read_features(ids), {}
        explanations = (
            blend.explain_scores(feature_blobs, positive_examples, weights, any_orientation)
            if positive_examples
            else []
        )
        if any_orientation and positive_examples:
            columns["orientation"] = [explanation["orientation"] for explanation in explanations]
        if explain:
            columns["channels"] = self._explain_components(
                feature_blobs, [explanation["channels"] for explanation in explanations]
            )
        return columns

    def _explain_components(
        self, feature_blobs: list[bytes], channel_scores: list[dict[str, Any]]
    ) -> list[dict[str, Any]]:
        """Return, for each of `feature_blobs`, the score and overall weight of every channel and query component.

        `channel_scores` has each image's scores against its nearest example, and is empty without examples.
        """
        components = {}
        if self._text_query or self.query.colors or self.query.sketch:
            arrays = {
                "channels": blob.stack_parts(feature_blobs, blob.CHANNELS_SLICE),
                "palette": blob.stack_parts(feature_blobs, blob.PALETTE_SLICE),
            }
            arrays |= stack_sections(feature_blobs, {_TEXT_ARRAY_NAME})
            components = self._compute_components(arrays, np.arange(len(feature_blobs)))
        if not components and self.request.has_image:
            return channel_scores
        examples_weight = 1 - sum(weight for weight, _ in components.values())
        return [
            {
                name: entry | {"weight": entry["weight"] * examples_weight}
                for name, entry in channels.items()
                if self.request.has_image or entry["weight"]
            }
            | {
                name: {"score": similarities.item(index), "weight": weight}
                for name, (weight, similarities) in components.items()
            }
            for index, channels in enumerate(channel_scores or [{}] * len(feature_blobs))
        ]
