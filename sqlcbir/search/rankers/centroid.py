"""The two-stage search of Sun and Wu: VQ cells by distance from the query, then each cell's images by distance D."""

import numpy as np

from sqlcbir.arrays import Int16Array, Int32Array, Int64Array
from sqlcbir.descriptors.codebook import rank_codes
from sqlcbir.descriptors.orientation import ORIENTATIONS
from sqlcbir.descriptors.serialization import blob
from sqlcbir.scoring import centroid
from sqlcbir.search.grouping import GroupAssignment
from sqlcbir.search.query.options import ANY_ORIENTATION, EXPLAIN, MIN_SCORE
from sqlcbir.search.rankers.base import Ranker, ResultColumns
from sqlcbir.store.chunks import validate_feature_rows
from sqlcbir.store.codebook import read_codebook
from sqlcbir.store.images import read_feature_rows, select_ids_by_vq_code


class CentroidRanker(Ranker):
    """Orders images by their cell's rank, then by D, then by id. Cells are loaded lazily."""

    def prepare(self) -> None:
        self._codebook = read_codebook(self.database)
        self._cells: dict[int | None, tuple[Int64Array, Int16Array]] = {}

    def rank(
        self, positive_examples: list[bytes], negative_examples: list[bytes], result_slice: slice
    ) -> ResultColumns:
        query, min_score = np.frombuffer(positive_examples[0][blob.CENTROIDS_SLICE], np.int16), self.request[MIN_SCORE]
        permutations = centroid.pack_permutations(self.request[ANY_ORIENTATION])
        codes = self._rank_cells(positive_examples[0])
        groups = self.grouping.get_assignment() if self.grouping else None
        needed_count = min(result_slice.stop, groups.group_count) if groups else result_slice.stop
        cell_results, match_count, found_groups = [], 0, np.empty(0, np.int32)
        for code in codes:
            ids, centroids = self._load_cell(code, groups, found_groups)
            distances, orientations = centroid.compute_distances(centroids, query, permutations)
            order = np.lexsort((ids, distances))
            order = order[1 - distances[order] >= min_score]
            if groups:
                order = order[groups.find_first_members(ids[order])]
                found_groups = np.append(found_groups, groups.get_codes(ids[order]))
            cell_results.append((ids[order], distances[order], orientations[order], np.full(len(order), code)))
            if (match_count := match_count + len(order)) >= needed_count:
                break
        ids, distances, orientations, cells = (
            np.concatenate(column)[result_slice] for column in zip(*cell_results, strict=True)
        )
        scores = 1 - distances
        columns: ResultColumns = {"id": ids, "score": scores, "distance": distances, "vq_code": cells}
        if self.request[ANY_ORIENTATION]:
            columns["orientation"] = [ORIENTATIONS[index] for index in orientations]
        if self.request[EXPLAIN]:
            columns["channels"] = [{"centroids": {"score": score, "weight": 1.0}} for score in scores.tolist()]
        return columns

    def _rank_cells(self, features: bytes) -> list[int | None]:
        """Return the VQ codes by ascending distance from `features`, then None for images that have no code yet."""
        if self._codebook is None:
            return [None]
        return [*rank_codes(self._codebook.decode_histograms([features])[0], self._codebook.codewords).tolist(), None]

    def _load_cell(
        self, code: int | None, groups: GroupAssignment | None, found_groups: Int32Array
    ) -> tuple[Int64Array, Int16Array]:
        """Return the ids and the (n, 18) centroids of the images in cell `code` that pass the filter.

        With `groups`, the images whose group code is in `found_groups` are omitted, and the cell is read again.
        """
        if groups or code not in self._cells:
            ids = select_ids_by_vq_code(self.database, code)
            if groups:
                ids = ids[~np.isin(groups.get_codes(ids), found_groups[found_groups > 0])]
            if self.image_filter is not None:
                ids = ids[self.image_filter.compute_mask(ids)]
            ids, blobs = validate_feature_rows(read_feature_rows(self.database, ids.tolist()))
            self._cells[code] = ids, blob.stack_parts(blobs, blob.CENTROIDS_SLICE).view(np.int16)
        return self._cells[code]
