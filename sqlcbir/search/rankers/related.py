"""The ranker of the `related` method."""

import numpy as np

from sqlcbir.arrays import Float64Array, IndexArray
from sqlcbir.models.registry import TEXT_CHANNEL
from sqlcbir.scoring.blend import ExampleSet
from sqlcbir.scoring.diffusion import NEIGHBOR_COUNT, TOP_MATCH_COUNT, compute_channel_boost, compute_diffusion_scores
from sqlcbir.scoring.weights import ChannelWeights, make_single_channel_weights, normalize_weights
from sqlcbir.search.feature_index import FeatureChunk, gather_rows
from sqlcbir.search.query.options import ANY_ORIENTATION, MIN_SCORE
from sqlcbir.search.rankers.base import ResultColumns
from sqlcbir.search.rankers.blend import BlendRanker
from sqlcbir.search.scan import make_pruned_scorer, scan_chunks

# The graph's size is independent of k, so that pages of results are consistent.
_CANDIDATE_COUNT = 1000
# The weight of the `blend` score. Images outside the graph have only this term, so they rank after those in it.
_BLEND_WEIGHT = 0.2


class RelatedRanker(BlendRanker):
    """Ranks by `blend`, then re-ranks the top candidates by diffusion on their k-nearest-neighbor graph."""

    def prepare(self) -> None:
        super().prepare()
        self.array_names.add("channels")
        self.chunks = self.index.load_chunks(self.database, self.array_names)

    def rank(
        self, positive_examples: list[bytes], negative_examples: list[bytes], result_slice: slice
    ) -> ResultColumns:
        positive_examples, weights = self.query.attach_vectors(positive_examples), self.query.weights
        ids, blend_scores = self.find_top_matches(
            positive_examples, negative_examples, max(result_slice.stop, _CANDIDATE_COUNT), -np.inf
        )
        if self.grouping and len(ids) >= _CANDIDATE_COUNT:  # The candidates may span too few groups.
            best_ids, best_scores = self.find_top_matches(
                positive_examples, negative_examples, result_slice.stop, -np.inf, self.grouping
            )
            is_new = ~np.isin(best_ids, ids)
            ids, blend_scores = np.append(ids, best_ids[is_new]), np.append(blend_scores, best_scores[is_new])
        scores = _BLEND_WEIGHT * blend_scores
        if len(id_order := ids[:_CANDIDATE_COUNT].argsort()):
            candidates, rows = gather_rows(self.chunks, ids[id_order], self.array_names), np.arange(len(id_order))
            if positive_examples:
                weights = self._boost_weights(weights, candidates, np.flatnonzero(id_order < TOP_MATCH_COUNT))
            similarities = self.compute_scores(
                candidates,
                rows,
                self.make_example_set(positive_examples + negative_examples, weights),
                len(positive_examples),
            )
            diffusion_scores = compute_diffusion_scores(
                *self._build_knn_graph(candidates, weights if positive_examples else self._get_fallback_weights()),
                1 - similarities,
            )
            diffusion_scores[blend_scores[id_order] == 1] = 1  # The query itself and its exact copies stay first.
            scores[id_order] += (1 - _BLEND_WEIGHT) * diffusion_scores
        order = np.lexsort((ids, -scores))
        if self.grouping:
            order = order[self.grouping.get_assignment(ids).find_first_members(ids[order])]
        order = order[scores[order] >= self.request[MIN_SCORE]][result_slice]
        return {
            "id": ids[order],
            "score": scores[order],
            **self.build_explanation_columns(ids[order], positive_examples, weights),
        }

    def _boost_weights(self, weights: ChannelWeights, candidates: FeatureChunk, top_rows: IndexArray) -> ChannelWeights:
        """Return `weights`, boosted for the channels that best separate the neighbors of `top_rows` in `candidates`."""
        named_weights = weights.to_dict()
        for name in (name for name, weight in named_weights.items() if 0 < weight < 1):
            examples = self._make_candidate_examples(candidates, top_rows, make_single_channel_weights(name))
            named_weights[name] *= compute_channel_boost(
                name, examples.compute_distances(candidates, np.arange(len(candidates["ids"])))[0]
            )
        return normalize_weights(named_weights)

    def _get_fallback_weights(self) -> ChannelWeights:
        """Return the weights for comparing candidates if the query has only text, colors or a sketch."""
        return (
            make_single_channel_weights(TEXT_CHANNEL.name)
            if self.query.text
            else normalize_weights({"color": 1, "layout": bool(self.query.sketch)})
        )

    def _make_candidate_examples(
        self, candidates: FeatureChunk, rows: IndexArray | slice, weights: ChannelWeights
    ) -> ExampleSet:
        return ExampleSet(
            {name: candidates[name][rows] for name in self.array_names}, weights, self.request[ANY_ORIENTATION]
        )

    def _build_knn_graph(self, candidates: FeatureChunk, weights: ChannelWeights) -> tuple[IndexArray, Float64Array]:
        """Return the row indices of each candidate's nearest neighbors, and the distances to them."""
        candidate_count = len(candidates["ids"])
        self.index.ensure_grouping(self.chunks)  # Fit the grouping to the full collection, not to the candidates.
        scorer = make_pruned_scorer(
            self.index, [candidates], self._make_candidate_examples(candidates, slice(None), weights)
        )
        ids, scores, _ = scan_chunks(
            [candidates], scorer, NEIGHBOR_COUNT + 1, -np.inf, None, candidate_count
        ).get_neighbors(candidates["ids"])
        return candidates["ids"].searchsorted(ids), 1 - scores
