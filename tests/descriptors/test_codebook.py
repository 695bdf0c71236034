import numpy as np
import pytest

from sqlcbir.descriptors.codebook import find_nearest_codes, iterate_training_passes, rank_codes, train_codebook


def make_histograms(count, seed=0, bins=256):
    rng = np.random.default_rng(seed)
    values = rng.random((count, bins)) ** 4 * (rng.random((count, bins)) < 0.15)
    return (values / np.linalg.norm(values, axis=1, keepdims=True)).astype(np.float32)


def compute_squared_distances(points, codebook):
    return ((points[:, None].astype(float) - codebook) ** 2).sum(axis=2)


@pytest.mark.parametrize("size", [1, 2, 3, 16, 37, 100])
def test_distortion_is_monotonic_and_codebook_reaches_size(size):
    points = make_histograms(200)
    codebooks, reported = zip(*iterate_training_passes(points, size), strict=True)
    distortions = [compute_squared_distances(points, codebook).min(axis=1).mean() for codebook in codebooks]
    np.testing.assert_allclose(reported, distortions, atol=1e-5)
    assert (np.diff(distortions) <= 1e-6).all()
    assert len(codebooks[-1]) == size == len(set(find_nearest_codes(points, codebooks[-1])))


def test_codewords_equal_means_of_separated_clusters():
    labels = np.arange(150) % 5
    points = make_histograms(5)[labels] + np.float32(0.05) * make_histograms(150, seed=1)
    codebook = train_codebook(points, 5)
    means = np.array([points[labels == label].mean(axis=0) for label in range(5)])
    np.testing.assert_allclose(codebook[find_nearest_codes(means, codebook)], means, atol=1e-5)


@pytest.mark.parametrize(("distinct_count", "repeat_count"), [(1, 1), (1, 5000), (7, 1), (7, 30), (50, 2)])
def test_codebook_size_is_limited_to_distinct_histogram_count(distinct_count, repeat_count):
    points = make_histograms(distinct_count)
    codebook = train_codebook(points.repeat(repeat_count, axis=0), 256)
    assert len(codebook) == distinct_count
    np.testing.assert_allclose(codebook[find_nearest_codes(points, codebook)], points, atol=1e-4)


def test_empty_input_returns_empty_codebook_and_codes():
    assert train_codebook(make_histograms(0), 4).shape == (0, 256)
    assert len(find_nearest_codes(make_histograms(0), make_histograms(3))) == 0


def test_training_is_deterministic():
    np.testing.assert_array_equal(train_codebook(make_histograms(300), 20), train_codebook(make_histograms(300), 20))


def test_codes_rank_by_euclidean_distance():
    points, codebook = (
        make_histograms(20),
        make_histograms(37, seed=1) * np.linspace(0.5, 1, 37, dtype=np.float32)[:, None],
    )
    for point, distances in zip(points, compute_squared_distances(points, codebook), strict=True):
        assert (np.diff(distances[rank_codes(point, codebook)]) > -1e-6).all()


def test_code_is_independent_of_batch_in_near_tie():
    points, codeword = make_histograms(600), make_histograms(1, seed=1) / 1000
    codebook = codeword * (1 + np.random.default_rng(2).normal(0, 1e-7, (19, 256))).astype(np.float32)
    batch_codes = find_nearest_codes(points, codebook).tolist()
    assert len(set(batch_codes)) > 1
    assert batch_codes == [find_nearest_codes(point[None], np.asfortranarray(codebook))[0] for point in points]
    assert batch_codes == [rank_codes(point, codebook)[0] for point in points]


def test_codebook_with_too_few_bins_raises():
    with pytest.raises(ValueError, match="more bins"):
        find_nearest_codes(make_histograms(3, bins=512), make_histograms(3))
