import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sqlcbir
from sqlcbir.descriptors.centroids import compute_centroid_distances
from sqlcbir.descriptors.channels.registry import CHANNELS
from sqlcbir.descriptors.histogram import encode_histogram
from sqlcbir.descriptors.segmentation import find_regions
from sqlcbir.descriptors.serialization import blob
from sqlcbir.errors import FeaturesError, OptionError
from tests.support.model_fixtures import read_subject_section, replace_subject_section
from tests.support.synthetic_images import encode_to_bytes, make_shapes_image


@pytest.fixture(scope="module")
def features():
    return sqlcbir.features(make_shapes_image(1))


def test_blob_parts_round_trip(features):
    pixels = np.array(make_shapes_image(1))
    regions = find_regions(pixels)
    assert blob.read_clusters(features)[:, :3] == pytest.approx(regions.colors[:8], abs=0.0051)
    assert blob.read_clusters(features)[:, 3] == pytest.approx(regions.area_fractions[:8], abs=2e-5)
    assert blob.read_centroid_distances(features) == pytest.approx(compute_centroid_distances(pixels), abs=2e-5)
    assert blob.read_histogram(features) == encode_histogram(pixels)
    assert len(features[blob.CHANNELS_SLICE]) == sum(channel.size for channel in CHANNELS) == 384


def test_features_are_equal_for_every_input_type(features, tmp_path):
    image = make_shapes_image(1)
    image.save(tmp_path / "a.png")
    for source in tmp_path / "a.png", str(tmp_path / "a.png"), encode_to_bytes(image), np.asarray(image), features:
        assert sqlcbir.features(source) == features


def test_crop_option_equals_features_of_cropped_image(features):
    assert sqlcbir.features(make_shapes_image(1), crop="10,20,100,60") == sqlcbir.features(
        make_shapes_image(1).crop((10, 20, 110, 80))
    )
    with pytest.raises(OptionError, match="cannot be cropped"):
        sqlcbir.features(features, crop="0,0,5,5")


def test_subject_section_preserves_other_parts(features):
    section = bytes(range(196)) * 2
    extended = blob.validate_blob(replace_subject_section(features, section))
    assert (read_subject_section(features), read_subject_section(extended)) == (None, section)
    assert blob.read_histogram(extended) == blob.read_histogram(features)
    assert extended[blob.CHANNELS_SLICE] == features[blob.CHANNELS_SLICE]


def test_validation_rejects_bit_flips_and_truncation(features):
    for offset in range(len(features)):
        for damaged in (
            features[:offset],
            *(features[:offset] + bytes([features[offset] ^ bit]) + features[offset + 1 :] for bit in (1, 128)),
        ):
            with pytest.raises(FeaturesError):
                blob.validate_blob(damaged)


@given(st.one_of(st.binary(max_size=2000), st.binary(max_size=2000).map(b"CBIR".__add__), st.text(), st.floats()))
def test_validation_rejects_arbitrary_values(value):
    with pytest.raises(FeaturesError):
        blob.validate_blob(value)


@given(st.binary(min_size=1, max_size=16))
def test_validation_rejects_trailing_bytes(features, tail):
    with pytest.raises(FeaturesError, match="damaged"):
        blob.validate_blob(features + tail)


def test_newer_format_error_suggests_upgrade(features):
    with pytest.raises(FeaturesError, match=r"has format 3.*Upgrade"):
        blob.validate_blob(features[:8] + b"\3" + features[9:])
