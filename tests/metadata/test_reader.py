import io
import json
import shutil
import subprocess

import pytest
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IFDRational

from sqlcbir.metadata.reader import read_metadata
from tests.support.synthetic_images import encode_to_bytes, make_shapes_image


@pytest.mark.parametrize(
    ("hemispheres", "degrees", "expected"),
    [("NE", 10.0, (10.5, 20.25)), ("SW", 10.0, (-10.5, -20.25)), ("NE", IFDRational(0, 0), None)],
)
def test_coordinates_are_signed_by_hemisphere(hemispheres, degrees, expected):
    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {1: hemispheres[0], 2: (degrees, 30.0, 0.0), 3: hemispheres[1], 4: (20.0, 15.0, 0.0)}
    assert (
        read_metadata(Image.open(io.BytesIO(encode_to_bytes(make_shapes_image(1), "JPEG", exif=exif)))).coordinates
        == expected
    )


@pytest.mark.skipif(not shutil.which("exiftool"), reason="needs ExifTool")
def test_the_coordinates_of_real_photos_are_those_that_exiftool_reads(dataset_directory):
    tags = ["-Composite:GPSLatitude", "-Composite:GPSLongitude"]
    command = ["exiftool", "-q", "-json", "-n", *tags, dataset_directory / "metadata", dataset_directory / "camera"]
    records = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    located = [record for record in records if record.get("GPSLatitude")]
    assert len(located) > 3
    for record in located:
        with Image.open(record["SourceFile"]) as image:
            assert read_metadata(image).coordinates == pytest.approx((record["GPSLatitude"], record["GPSLongitude"]))
