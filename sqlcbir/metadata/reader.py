"""Reads an image's EXIF, IPTC and XMP into one typed value. Corrupt metadata counts as absent."""

import math
from collections.abc import Buffer, Sequence
from mmap import mmap
from typing import NamedTuple

from PIL import ExifTags, Image

from sqlcbir.metadata.blocks import MetadataBlocks, find_blocks
from sqlcbir.metadata.exif import ExifDirectory, build_exif_source, build_fallback_source, read_directories
from sqlcbir.metadata.iptc import build_iptc_source, is_newer_than_xmp, restore_truncated_fields
from sqlcbir.metadata.merge import merge_sources
from sqlcbir.metadata.pillow_blocks import find_image_blocks
from sqlcbir.metadata.record import MetadataSource, PhotoMetadata
from sqlcbir.metadata.sidecars import Sidecar
from sqlcbir.metadata.xmp import XmpStruct
from sqlcbir.metadata.xmp_fields import build_xmp_source
from sqlcbir.metadata.xmp_recovery import parse_or_recover_xmp

_Tag = ExifTags.Base
_MAX_BLOCK_COUNT = 4  # Of XMP, and of IPTC.


class Metadata(NamedTuple):
    """The facts that distinguish a camera's original from its copies."""

    captured_at: str | None  # "YYYY-MM-DD HH:MM:SS" of the exposure, else of the scan.
    modified_at: str | None
    shutter_time: tuple[str, str] | None  # EXIF DateTimeOriginal and SubsecTimeOriginal, verbatim.
    coordinates: tuple[float, float] | None  # Latitude and longitude in degrees, negative to the south and west.
    has_camera: bool
    is_exported: bool  # The EXIF was copied from a file with other dimensions or an earlier modification time.

    @property
    def taken_at(self) -> str | None:
        return self.captured_at or self.modified_at

    @property
    def is_camera_original(self) -> bool:
        return self.has_camera and not self.is_exported


def read_photo_metadata(content: Buffer, sidecars: Sequence[Sidecar] = ()) -> PhotoMetadata:
    """Return the metadata of the image file `content` (bytes or an mmap) with its `sidecars`, from `read_sidecars`.

    It decodes no pixels, keeps no reference to `content`, and never raises for bad data.
    """
    return parse_blocks(find_blocks(content if isinstance(content, bytes | mmap) else bytes(content)), sidecars)


def parse_blocks(blocks: MetadataBlocks, sidecars: Sequence[Sidecar] = ()) -> PhotoMetadata:
    """Return the metadata in `blocks`, from `find_blocks` or `find_image_blocks`, with the photo's `sidecars`."""
    tags, gps = read_directories(blocks)
    return merge_sources(build_exif_source(tags, gps), _build_other_sources(blocks, tags), sidecars)


def load_metadata(image: Image.Image) -> None:
    """Decode `image` if its format stores metadata after the pixels, or exposes it only with them."""
    if image.format in ("PNG", "JXL"):
        image.load()


def read_metadata(image: Image.Image) -> Metadata:
    """Return the times, position and camera flags of `image`. Call `load_metadata` first."""
    blocks = find_image_blocks(image)
    tags, gps = read_directories(blocks)
    exif = build_exif_source(tags, gps)
    # Nothing overrides the capture time in EXIF, so the other blocks are parsed only in its absence.
    captured_at = merge_sources(exif, [] if exif.capture_times else _build_other_sources(blocks, tags), ()).captured_at
    original, fields = tags.get_text(_Tag.DateTimeOriginal), exif.fields
    sides = {side for side in map(tags.get_number, (_Tag.ExifImageWidth, _Tag.ExifImageHeight)) if not math.isnan(side)}
    return Metadata(
        captured_at=captured_at,
        modified_at=fields.modified_at,
        shutter_time=(original, tags.get_text(_Tag.SubsecTimeOriginal)) if original else None,
        coordinates=None
        if fields.latitude is None or fields.longitude is None
        else (fields.latitude, fields.longitude),
        has_camera=bool(fields.make or fields.model),
        is_exported=tags.is_modified or sides not in (set(), set(image.size)),
    )


def _build_other_sources(blocks: MetadataBlocks, tags: ExifDirectory) -> list[MetadataSource]:
    """Return the sources that EXIF overrides, in the Metadata Working Group's order: XMP, IPTC and the Windows tags.

    IPTC precedes XMP if it was modified later.
    """
    sources: list[MetadataSource] = []
    if blocks.xmp:
        packets = list(dict.fromkeys(blocks.xmp))[:_MAX_BLOCK_COUNT]
        sources.append(build_xmp_source(XmpStruct.from_trees(map(parse_or_recover_xmp, packets))))
    if blocks.iptc:
        iptc = build_iptc_source(blocks.iptc[0])
        if sources and is_newer_than_xmp(blocks):
            sources.insert(0, iptc._replace(fields=restore_truncated_fields(iptc.fields, sources[0].fields)))
        else:
            sources.append(iptc)
        sources += map(build_iptc_source, blocks.iptc[1:_MAX_BLOCK_COUNT])
    return [*sources, build_fallback_source(tags)]
