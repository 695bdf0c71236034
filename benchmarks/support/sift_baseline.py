"""The baseline for `lookup`: OpenCV's SIFT on the stored thumbnails, a Faiss inverted index, and RANSAC."""

import cv2
import faiss
import numpy as np

STORED_KEYPOINT_COUNT, QUERY_KEYPOINT_COUNT, QUERY_SIDE = 300, 1200, 640
NEIGHBOR_COUNT, VERIFIED_CANDIDATE_COUNT = 6, 6
# This permutation gives the descriptors of the mirrored image, which avoids a second extraction.
_MIRROR_PERMUTATION = np.arange(128).reshape(4, 4, 8)[::-1, :, -np.arange(8)].ravel()


def _extract_root_sift(grey, max_count):
    """Return the positions (n, 2) and RootSIFT descriptors (n, 128) of about `max_count` keypoints in `grey`."""
    points, descriptors = cv2.SIFT_create(max_count, contrastThreshold=0.01).detectAndCompute(grey, None)
    if not points:
        return np.empty((0, 2), np.float32), np.empty((0, 128), np.float32)
    return cv2.KeyPoint_convert(points), np.sqrt(descriptors / (descriptors.sum(axis=1, keepdims=True) + 1e-6))


def _decode_grayscale(encoded):
    return cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_GRAYSCALE)


class SiftBaseline:
    """A SIFT index of the thumbnails in the database of `connection`."""

    def __init__(self, connection):
        cv2.setNumThreads(1)
        faiss.omp_set_num_threads(1)
        sample = connection.execute("SELECT jpeg FROM cbir_thumbnails ORDER BY image_id * 7919 % 1009 LIMIT 500")
        self.index = faiss.index_factory(128, "PCA64,IVF2048,PQ16")
        self.index.train(
            np.concatenate(
                [_extract_root_sift(_decode_grayscale(jpeg), STORED_KEYPOINT_COUNT)[1] for (jpeg,) in sample]
            )
        )
        positions, image_ids = [], []
        for image_id, jpeg in connection.execute("SELECT image_id, jpeg FROM cbir_thumbnails"):
            points, descriptors = _extract_root_sift(_decode_grayscale(jpeg), STORED_KEYPOINT_COUNT)
            self.index.add(descriptors)
            positions.append(points)
            image_ids.append(np.full(len(points), image_id, np.int32))
        self.positions, self.image_ids = np.concatenate(positions), np.concatenate(image_ids)

    def set_probe_count(self, cell_count):
        """Set the number of inverted lists that a search visits to `cell_count`."""
        faiss.extract_index_ivf(self.index).nprobe = cell_count

    def find_top_match(self, encoded):
        """Return the id of the image with the most inliers for the query `encoded`, with no threshold, or None."""
        grey = _decode_grayscale(encoded)
        if (scale := QUERY_SIDE / max(grey.shape)) < 1:
            grey = cv2.resize(grey, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        points, descriptors = _extract_root_sift(grey, QUERY_KEYPOINT_COUNT)
        if not len(points):
            return None
        distances, neighbor_indices = self.index.search(
            np.vstack([descriptors, descriptors[:, _MIRROR_PERMUTATION]]), NEIGHBOR_COUNT
        )
        query_indices, _ = hits = np.nonzero(neighbor_indices >= 0)
        margins = np.minimum(distances[:, -1:], 1) - distances
        candidate_keys = 2 * self.image_ids[neighbor_indices[hits]] + (query_indices >= len(points))
        best_id, max_inlier_count = None, 0
        for candidate_key in np.argsort(-np.bincount(candidate_keys, np.maximum(margins[hits], 0)))[
            :VERIFIED_CANDIDATE_COUNT
        ]:
            stored_points, query_points = (
                self.positions[neighbor_indices[hits][candidate_keys == candidate_key]],
                points[query_indices[candidate_keys == candidate_key] % len(points)],
            )
            inlier_mask = (
                cv2.findHomography(query_points * (-1 if candidate_key % 2 else 1, 1), stored_points, cv2.RANSAC, 3)[1]
                if len(stored_points) >= 4
                else None
            )
            inlier_count = (
                0 if inlier_mask is None else len(np.unique(stored_points[inlier_mask.ravel() > 0] // 4, axis=0))
            )
            if inlier_count > max_inlier_count:
                best_id, max_inlier_count = int(candidate_key // 2), inlier_count
        return best_id
