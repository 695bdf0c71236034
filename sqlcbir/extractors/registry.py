"""The registry of extractors. An extractor's schema, writes, erasure, row count and backfill follow from its entry."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# The rows of one image by table name, each without its leading `image_id`.
type ExtractedRows = Mapping[str, Sequence[tuple[object, ...]]]

LONG_IMAGE_CONDITION = "max(width, height) >= 3 * min(width, height)"


@dataclass(frozen=True)
class Extractor:
    """Computes rows from one image. Its functions are named as "module:function", and are imported on first use."""

    name: str
    """Its key in `Collection.info` and in `cbir_outdated`."""
    version: int
    """Starts at 1. Raise it when the output changes, and the next ingest recomputes the stored rows."""
    tables: Mapping[str, str]
    """The SQL definitions of the columns after `image_id`, by table name, which must start with "cbir_".

    The first table has exactly one row for each processed image. The others have any number.
    """
    extract: str
    """Maps an `ImageInput` to `ExtractedRows`. It runs in the worker process, which contains a crash or a hang."""
    finish: str | None = None
    """If set, maps the picklable result of `extract` to `ExtractedRows`. It runs where the features are computed.

    This is for JIT kernels: a small ingest loads those once in the calling process, and not in each worker.
    """
    accepts_thumbnail: bool = False
    """Whether the backfill uses the stored thumbnail, if there is one, instead of the original."""
    needs_pixels: bool = True
    """If false, it reads only `ImageInput.metadata`. Its backfill reads no whole files, and follows the sidecars."""
    keyword: str | None = None
    """The keyword of `Collection.ingest` and `Collection.add` that disables it when false."""
    condition: str | None = None
    """If set, only the rows of `cbir_images` that meet this SQL condition are processed. It needs a partial index.

    For any other image, the extractor returns no rows.
    """

    @property
    def main_table(self) -> str:
        """The name of the table with one row for each processed image."""
        return next(iter(self.tables))


EXTRACTORS = {
    extractor.name: extractor
    for extractor in [
        Extractor(
            "thumbnails",
            version=1,
            tables={"cbir_thumbnails": "jpeg BLOB NOT NULL"},
            extract="sqlcbir.extractors.builtin:extract_thumbnail",
            keyword="thumbnails",
        ),
        Extractor(
            "keypoints",
            version=1,
            tables={"cbir_keypoints": "points BLOB NOT NULL"},
            extract="sqlcbir.extractors.builtin:prepare_keypoint_input",
            finish="sqlcbir.extractors.builtin:detect_keypoints",
            accepts_thumbnail=True,
            keyword="lookup",
        ),
        Extractor(
            "quality",
            version=1,
            tables={"cbir_quality": "sharpness REAL NOT NULL, brightness REAL NOT NULL, contrast REAL NOT NULL"},
            extract="sqlcbir.extractors.builtin:extract_quality",
            accepts_thumbnail=True,
        ),
        Extractor(
            "metadata",
            version=1,
            tables={
                "cbir_metadata": """make TEXT, model TEXT, lens TEXT, focal_length REAL, focal_length_35mm REAL,
    f_number REAL, exposure_time REAL, iso INTEGER, utc_offset TEXT, latitude REAL, longitude REAL, altitude REAL,
    rating INTEGER, title TEXT, caption TEXT, creator TEXT, city TEXT, state TEXT, country TEXT""",
                "cbir_keywords": "kind TEXT NOT NULL, keyword TEXT NOT NULL, is_private INTEGER NOT NULL DEFAULT 0",
            },
            extract="sqlcbir.extractors.metadata:extract_metadata",
            finish="sqlcbir.extractors.metadata:build_metadata_rows",
            needs_pixels=False,
        ),
        Extractor(
            "strips",
            version=1,
            tables={"cbir_strips": "jpeg BLOB NOT NULL"},
            extract="sqlcbir.extractors.long_images:extract_strip",
            keyword="thumbnails",
            condition=LONG_IMAGE_CONDITION,
        ),
        Extractor(
            "tiles",
            version=1,
            tables={"cbir_tiles": "points BLOB NOT NULL"},
            extract="sqlcbir.extractors.long_images:decode_strip",
            finish="sqlcbir.extractors.long_images:detect_tile_keypoints",
            keyword="lookup",
            condition=LONG_IMAGE_CONDITION,
        ),
    ]
}


def select_extractors(**keywords: bool) -> list[Extractor]:
    """Return the extractors other than those whose `keyword` is false in `keywords`."""
    return [extractor for extractor in EXTRACTORS.values() if keywords.get(extractor.keyword or "", True)]


def list_extractor_tables() -> list[str]:
    """Return the names of the tables of all extractors."""
    return [table for extractor in EXTRACTORS.values() for table in extractor.tables]
