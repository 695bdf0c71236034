"""Compares each metadata field with ExifTool's, outside maker notes, and times both readers. Requires ExifTool.

    python -m benchmarks.metadata_accuracy DIRECTORY... [--verbose]

A field counts if either reader has a value for it. A zero that stands for "unknown" is no value.
"""

import argparse
import json
import math
import os
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

from sqlcbir.imaging.formats import detect_format_from_name, is_format_supported
from sqlcbir.metadata.reader import read_photo_metadata

# ExifTool's tags for each field, in order of precedence. Its MWG tags reconcile EXIF, IPTC and XMP, but
# omit a value that only XMP has if the IPTC digest is stale, so the underlying tags follow them.
TAGS_BY_FIELD = {
    "make": "EXIF:Make XMP:Make",
    "model": "EXIF:Model XMP:Model",
    "lens": "EXIF:LensModel XMP:LensModel XMP:Lens",
    "focal_length": "EXIF:FocalLength XMP:FocalLength",
    "focal_length_35mm": "EXIF:FocalLengthIn35mmFormat XMP:FocalLengthIn35mmFormat",
    "f_number": "EXIF:FNumber EXIF:ApertureValue XMP:FNumber",
    "exposure_time": "EXIF:ExposureTime EXIF:ShutterSpeedValue XMP:ExposureTime",
    "iso": "EXIF:ISO XMP:ISO",
    "utc_offset": "EXIF:OffsetTimeOriginal",
    "latitude": "Composite:GPSLatitude XMP:GPSLatitude",
    "longitude": "Composite:GPSLongitude XMP:GPSLongitude",
    "altitude": "Composite:GPSAltitude EXIF:GPSAltitude XMP:GPSAltitude",
    "rating": "MWG:Rating EXIF:Rating",
    "title": "XMP:Title IPTC:ObjectName EXIF:XPTitle",
    "caption": "MWG:Description XMP:Description IPTC:Caption-Abstract EXIF:XPComment EXIF:UserComment "
    "XMP:ImageDescription XMP:UserComment",
    "creator": "MWG:Creator XMP:Creator IPTC:By-line EXIF:XPAuthor",
    "city": "MWG:City XMP:City IPTC:City",
    "state": "MWG:State XMP:State IPTC:Province-State",
    "country": "MWG:Country XMP:Country IPTC:Country-PrimaryLocationName",
    "keywords": "MWG:Keywords XMP:Subject IPTC:Keywords EXIF:XPKeywords",
    "people": "XMP:RegionName XMP:RegionPersonDisplayName XMP:PersonInImage",
    "captured_at": "MWG:DateTimeOriginal XMP:DateCreated XMP:DateTimeOriginal MWG:CreateDate XMP:CreateDate",
}
POSITIVE_FIELDS = ("focal_length", "focal_length_35mm", "f_number", "exposure_time", "iso")
NUMERIC_FIELDS = (*POSITIVE_FIELDS, "latitude", "longitude", "altitude", "rating")


def read_expected_fields(paths):
    """Return ExifTool's value of each field, for each of `paths`."""
    tags = [f"-{tag}" for tags in TAGS_BY_FIELD.values() for tag in tags.split()]
    tags += ["-EXIF:FocalPlaneXResolution", "-Composite:ScaleFactor35efl"]
    with tempfile.TemporaryDirectory() as directory:
        # By default, the MWG tags make ExifTool skip blocks that it otherwise reads, such as IPTC in PNG.
        (config_path := Path(directory, "config")).write_text("$Image::ExifTool::MWG::strict = 0; 1;")
        command = ["exiftool", "-config", config_path, "-json", "-n", "-G", "-q", *tags, "-@", "-"]
        output = subprocess.run(command, input="\n".join(map(str, paths)).encode(), capture_output=True).stdout
    records = {record["SourceFile"]: record for record in json.loads(output, parse_int=str, parse_float=str)}
    return [convert_record(records.get(str(path), {})) for path in paths]


def get_values(record, name):
    return [record.get(tag.replace("MWG", "Composite"), "") for tag in TAGS_BY_FIELD[name].split()]


def convert_record(record):
    fields = {}
    for name in TAGS_BY_FIELD:
        candidates = (convert_value(name, value) for value in get_values(record, name))
        fields[name] = next((value for value in candidates if value is not None), None)
    if fields["latitude"] == fields["longitude"] == 0:
        fields["latitude"] = fields["longitude"] = None
    if not fields["focal_length_35mm"] and fields["focal_length"] and "EXIF:FocalPlaneXResolution" in record:
        scale_factor = float(record.get("Composite:ScaleFactor35efl", 0))
        fields["focal_length_35mm"] = round(fields["focal_length"] * scale_factor) or None
    time_with_offset = next(filter(None, get_values(record, "captured_at")), "").replace("Z", "+00:00")
    if time_with_offset[-6:-5] in ("+", "-"):
        fields["utc_offset"] = fields["utc_offset"] or time_with_offset[-6:]
    return fields


def convert_value(name, value):
    texts = [text for item in (value if isinstance(value, list) else [value]) if (text := str(item).strip())]
    if not texts:
        return None
    if name in NUMERIC_FIELDS:
        number = texts[0].split()[0]
        is_valid = number[-1].isdigit() and (name not in POSITIVE_FIELDS or float(number) > 0)
        return float(number) if is_valid else None
    if name == "captured_at":
        return texts[0][:19].replace(":", "-", 2) if texts[0][0] in "12" else None
    return tuple(dict.fromkeys(texts)) if name in ("keywords", "people") else "; ".join(texts)


def find_differences(metadata, expected_fields):
    """Return (actual, expected) by the name of each field that differs."""
    pairs = {name: (getattr(metadata, name), expected) for name, expected in expected_fields.items()}
    return {name: pair for name, pair in pairs.items() if not is_equal(name, *pair)}


def is_equal(name, actual, expected):
    if actual in (None, ()) or expected is None:
        return actual in (None, ()) and expected is None
    if name in NUMERIC_FIELDS:
        return math.isclose(actual, expected, rel_tol=1e-6)
    return actual.startswith(expected) if name == "captured_at" else actual == expected


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--verbose", action="store_true", help="print each difference")
    args = parser.parse_args()
    paths = [path for root in args.directories for path in sorted(root.rglob("*")) if path.is_file()]
    paths = [path for path in paths if is_format_supported(detect_format_from_name(path))]
    counts, seconds = Counter(), 0.0
    for path, expected_fields in zip(paths, read_expected_fields(paths), strict=True):
        content, start = path.read_bytes(), time.process_time()
        metadata = read_photo_metadata(content)
        seconds += time.process_time() - start
        differences = find_differences(metadata, expected_fields)
        field_count = sum(value is not None or name in differences for name, value in expected_fields.items())
        counts.update(files=field_count > 0, fields=field_count, equal=field_count - len(differences))
        for name, (actual, expected) in differences.items() if args.verbose else ():
            print(f"{path}: {name} is {actual!r:.100}, and ExifTool has {expected!r:.100}")
    print(f"{len(paths)} files, of which {counts['files']} have metadata")
    print(f"{counts['equal']} of {counts['fields']} fields are equal: {counts['equal'] / max(1, counts['fields']):.4f}")
    exiftool_seconds = os.times().children_user + os.times().children_system
    print(f"CPU ms a file: {1000 * seconds / len(paths):.2f}, and ExifTool {1000 * exiftool_seconds / len(paths):.2f}")


if __name__ == "__main__":
    main()
