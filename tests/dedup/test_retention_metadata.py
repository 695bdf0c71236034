"""Tests that a copy with redundant pixels is retained if deleting it would lose metadata or other content."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.metadata import containers
from tests.support.synthetic_images import encode_to_bytes, make_textured_image

Tag = ExifTags.Base


@pytest.mark.parametrize(("image_format", "quality"), [("JPEG", 40), ("JPEG", 75), ("WEBP", 60)])
def test_original_is_not_spare_beside_png_of_its_lossy_copy(workspace, image_format, quality):
    original = Image.open(workspace.save("lib/z.jpg", encode_to_bytes(make_textured_image(1), "JPEG", quality=96)))
    workspace.save(
        "lib/a.png",
        Image.open(workspace.save("low_quality", encode_to_bytes(original, image_format, quality=quality))).convert(
            "RGB"
        ),
    )
    workspace.ingest()
    assert "z.jpg" not in workspace.list_spares()


def test_retains_library_files_sidecar_owners_and_symlink_targets(workspace):
    content = encode_to_bytes(make_textured_image(1), "JPEG")
    for name in (
        "a",
        "unreferenced",
        "P.photoslibrary/originals/b",
        "P.photoslibrary/originals/c",
        "rated",
        "rated too",
        "linked",
    ):
        workspace.save(f"lib/{name}.jpg", content)
    for name in "rated", "rated too":
        workspace.save(f"lib/{name}.xmp", f"<rating>{name}</rating>".encode())
    Path("link.jpg").symlink_to("lib/linked.jpg")
    workspace.collection.ingest("link.jpg")
    workspace.ingest()
    assert sorted(workspace.list_spares()) == ["a.jpg", "unreferenced.jpg"]


def build_exif_options(tags):
    exif = Image.Exif()
    exif.update(tags)
    return {"exif": exif}


def build_xmp_options(text):
    namespaces = 'xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:p="urn:properties"'
    return {"xmp": f"<rdf:RDF {namespaces}><rdf:Description {text}</rdf:Description></rdf:RDF>".encode()}


def build_iptc_options(caption):
    field = b"\x1c\2\x78" + len(caption).to_bytes(2) + caption
    block = b"Photoshop 3.0\x008BIM\4\4\0\0" + len(field).to_bytes(4) + field
    return {"extra": b"\xff\xed" + (len(block) + 2).to_bytes(2) + block}


METADATA_BUILDERS = {
    "caption": lambda variant: build_exif_options({Tag.ImageDescription: f"Grandmother, aged {variant}"}),
    "keyword from Windows": lambda variant: build_exif_options({Tag.XPKeywords: f"trip {variant}".encode("utf-16-le")}),
    "GPS coordinates": lambda variant: build_exif_options(
        {Tag.GPSInfo: {2: (51.0, 30.0, 0.0), 4: (float(variant), 0.0, 0.0)}}
    ),
    "rating": lambda variant: build_xmp_options(f'p:Rating="{variant}">'),
    "keyword": lambda variant: build_xmp_options(
        f"><p:subject><rdf:Bag><rdf:li>trip {variant}</rdf:li></rdf:Bag></p:subject>"
    ),
    "IPTC caption": lambda variant: build_iptc_options(b"Harbour %d" % variant),
    "comment": lambda variant: {"comment": f"Roll {variant}"},
}


@pytest.mark.parametrize("metadata_name", METADATA_BUILDERS)
def test_retains_copy_with_unique_metadata(workspace, metadata_name):
    workspace.save("lib/a.jpg", make_textured_image(1), **METADATA_BUILDERS[metadata_name](1))
    workspace.save("lib/same.jpg", make_textured_image(1).reduce(2), **METADATA_BUILDERS[metadata_name](1))
    workspace.save("lib/other.jpg", make_textured_image(1).reduce(2), **METADATA_BUILDERS[metadata_name](2))
    workspace.save("lib/signed.jpg", make_textured_image(1).reduce(2), comment="Created with GIMP")
    workspace.ingest()
    assert sorted(workspace.list_spares()) == ["same.jpg", "signed.jpg"]


def encode_photo(image_format, **options):
    return encode_to_bytes(make_textured_image(1, (240, 160)), image_format, **options)


def build_jpeg_pair(segments, common_tags=None):
    baseline = encode_photo("JPEG", **build_exif_options(common_tags or {}))
    return baseline, containers.insert_jpeg_segments(baseline, segments)


def build_tag_pair(tags, common_tags=None):
    common_tags = common_tags or {}
    return tuple(encode_photo("JPEG", **build_exif_options(common_tags | extra)) for extra in ({}, tags))


def build_xmp_pair(prefix, uri, name):
    return build_jpeg_pair([containers.build_xmp_segment(f'xmlns:{prefix}="{uri}" {prefix}:{name}="{PRIVATE_VALUE}"')])


def build_appended_pair(image_format, data):
    return (baseline := encode_photo(image_format)), baseline + data


def build_fourth_band_pair():
    tifffile = pytest.importorskip("tifffile")
    samples = np.dstack([make_textured_image(1, (240, 160)), make_textured_image(2, (240, 160)).convert("L")])
    tifffile.imwrite(file := io.BytesIO(), samples, photometric="rgb", extrasamples=[0], metadata=None)
    return encode_photo("TIFF"), file.getvalue()


def build_hidden_colors_pair():
    pixels = np.array(make_textured_image(1, (240, 160)).convert("RGBA"))
    pixels[:, :80, 3] = 0
    return encode_to_bytes(Image.fromarray(pixels * (pixels[..., 3:] > 0))), encode_to_bytes(Image.fromarray(pixels))


PRIVATE_VALUE = "48.8584"
CAMERA_TAGS = {Tag.Make: "Camera"}
# Maps the text that the reason must contain to a builder of two files: without and with that item.
EXTRA_CONTENTS = {
    "XMP exif:GPSLatitude": lambda: build_xmp_pair("exif", "http://ns.adobe.com/exif/1.0/", "GPSLatitude"),
    "XMP photoshop:State": lambda: build_xmp_pair("photoshop", "http://ns.adobe.com/photoshop/1.0/", "State"),
    "XMP crs:CropTop": lambda: build_xmp_pair("crs", "http://ns.adobe.com/camera-raw-settings/1.0/", "CropTop"),
    "XMP acdsee:notes": lambda: build_xmp_pair("acdsee", "http://ns.acdsee.com/iptc/1.0/", "notes"),
    "XMP GDepth:Data": lambda: build_jpeg_pair(
        containers.build_extended_xmp_segments(f'xmlns:GDepth="urn:depth" GDepth:Data="{PRIVATE_VALUE * 20_000}"')
    ),
    "EXIF DateTimeDigitized": lambda: build_tag_pair({Tag.ExifOffset: {Tag.DateTimeDigitized: "2001:02:03 04:05:06"}}),
    "EXIF DateTime": lambda: build_tag_pair({Tag.DateTime: "2001:02:03 04:05:06"}),
    "EXIF LensModel": lambda: build_tag_pair({Tag.ExifOffset: {Tag.LensModel: PRIVATE_VALUE}}, CAMERA_TAGS),
    "IPTC DateCreated": lambda: build_jpeg_pair([containers.build_iptc_segment(55, b"20010203")]),
    "box mpvd": lambda: build_appended_pair("AVIF", containers.build_box(b"mpvd", b"\0\0\0\x08ftyp")),
    "data after the end of the image": lambda: build_appended_pair(
        "JPEG", encode_to_bytes(make_textured_image(2, (16, 16)), "JPEG")
    ),
    "an extra sample that is not alpha": build_fourth_band_pair,
    "EXIF tag 33550": lambda: (encode_photo("TIFF"), encode_photo("TIFF", tiffinfo={33550: (0.5, 0.5, 0.0)})),
    "PNG text mxfile": lambda: (
        encode_photo("PNG"),
        containers.insert_png_chunk(encode_photo("PNG"), b"tEXt", b"mxfile\0" + PRIVATE_VALUE.encode()),
    ),
    "colours under its transparent pixels": build_hidden_colors_pair,
}


@pytest.mark.parametrize("label", EXTRA_CONTENTS)
def test_retains_file_with_extra_item_and_names_item_in_reason(workspace, label):
    baseline, extended = EXTRA_CONTENTS[label]()
    suffix = Image.open(io.BytesIO(baseline)).format.lower()
    workspace.save(f"lib/photo.{suffix}", baseline)
    workspace.save(f"lib/photo (2).{suffix}", extended)
    workspace.ingest()
    assert workspace.list_spares() == [f"photo.{suffix}"]
    ((keeper, other),) = workspace.collection.duplicates(prefer=f"photo.{suffix}")
    assert (keeper.spare, other.spare, label in other.reason, PRIVATE_VALUE in other.reason) == (
        False,
        False,
        True,
        False,
    )


def test_retains_both_files_if_only_gps_hemisphere_differs(workspace):
    for latitude, longitude in "NE", "SW":
        gps = {1: latitude, 2: (51.0, 30.0, 0.0), 3: longitude, 4: (7.0, 0.0, 0.0)}
        workspace.save(f"lib/{latitude}.jpg", encode_photo("JPEG", **build_exif_options({Tag.GPSInfo: gps})))
    workspace.ingest()
    assert [[is_spare for *_, is_spare in group] for group in workspace.list_groups()] == [[False, False]]


REPORTED_CASES = """
    xmp-gps xmp-date exif-digitized-date iptc-date exif-lens-exposure xmp-location xmp-develop-settings
    xmp-acdsee-caption heic-motion-photo avif-motion-photo xmp-depth-map small-gain-map tiff-fourth-band geotiff
    png-diagram-source gps-hemisphere
"""


@pytest.mark.parametrize("case", REPORTED_CASES.split())
def test_only_baseline_file_is_spare_in_reported_cases(workspace, dataset_directory, case):
    if "heic" in case:
        pytest.importorskip("pillow_heif", reason="needs the heic extra")
    shutil.copytree(dataset_directory / "reported/retention" / case, "lib", copy_function=shutil.copyfile)
    workspace.ingest()
    (baseline,) = Path("lib").glob("photo.*")
    assert workspace.list_spares() == ([] if case == "gps-hemisphere" else [baseline.name])
    assert workspace.list_spares(prefer=baseline.name) == []
