"""The ranker of the `clusters` method."""

import numpy as np

from sqlcbir.arrays import IndexArray
from sqlcbir.descriptors.serialization import blob
from sqlcbir.scoring import clusters
from sqlcbir.scoring.top_k import TopK
from sqlcbir.search.feature_index import FeatureChunk
from sqlcbir.search.query.options import CLUSTERS, EXPLAIN, MIN_SCORE, WEIGHTS
from sqlcbir.search.rankers.base import Ranker, ResultColumns
from sqlcbir.search.scan import find_top_k, resolve_rows


class ClustersRanker(Ranker):
    """Ranks by the color-cluster similarity of Chen et al. to a single example."""

    def prepare(self) -> None:
        self._settings = clusters.parse_settings(self.request[WEIGHTS], self.request[CLUSTERS])
        self._chunks = self.index.load_chunks(self.database, {"clusters"})

    def rank(
        self, positive_examples: list[bytes], negative_examples: list[bytes], result_slice: slice
    ) -> ResultColumns:
        example = np.frombuffer(positive_examples[0][blob.CLUSTERS_SLICE], np.int16)

        def score_chunk(chunk: FeatureChunk, rows: IndexArray | None, top_k: TopK) -> None:
            rows, stored_clusters = resolve_rows(rows, chunk), chunk["clusters"].view(np.int16)
            top_k.push_candidates(
                chunk["ids"], rows, clusters.compute_similarities(stored_clusters, rows, example, *self._settings)
            )

        ids, scores = find_top_k(
            self._chunks, score_chunk, result_slice.stop, self.request[MIN_SCORE], self.image_filter, self.grouping
        )
        columns: ResultColumns = {"id": ids[result_slice], "score": scores[result_slice]}
        if self.request[EXPLAIN]:
            images = self.read_features(ids[result_slice])
            columns["channels"] = [
                clusters.explain_score(image, positive_examples[0], *self._settings) for image in images
            ]
        return columns
