"""The checks of single images: focus, exposure, information and size."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np
from PIL import Image

from sqlcbir.arrays import BoolArray, Float64Array
from sqlcbir.audit.checks import CheckSkippedError
from sqlcbir.audit.dataset import AuditDataset
from sqlcbir.audit.results import AuditFinding
from sqlcbir.concurrency import map_in_threads
from sqlcbir.descriptors.quality import ImageQuality, measure_quality
from sqlcbir.errors import ImageError
from sqlcbir.extractors.image_input import ImageInput
from sqlcbir.ingest.report import ProgressCallback
from sqlcbir.store.database import Database
from sqlcbir.store.images import read_thumbnail
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import fetch_compatible_rows

_MIN_SHARPNESS = 0.315
# An original under this many pixels on its longest side is often soft without being out of focus.
_SMALL_IMAGE_SIDE, _MIN_SMALL_IMAGE_SHARPNESS = 192, 0.24
_MIN_MEASURABLE_SIDE = 28
_MIN_CONTRAST = 0.06
# The minimum distance of the brightness from black or white, plus half of the contrast.
_MIN_EXPOSURE_MARGIN = 0.29
_MIN_CLIPPED_BRIGHTNESS, _MIN_CLIPPED_FRACTION, _MIN_PARTLY_CLIPPED_FRACTION = 0.65, 0.45, 0.12
_MAX_BACKDROP_FRACTION = 0.8
# An odd size differs from the median by this factor, and is this many interquartile ranges beyond the quartiles.
_ODD_SIZE_FACTOR, _ODD_SIZE_RANGE_COUNT = 3, 3
_MIN_SIZE_COUNT = 5


class ImageChecks:
    """The checks of the images in `dataset` that need no other image's pixels. It appends to `notes`."""

    def __init__(self, database: Database, dataset: AuditDataset, notes: list[str], progress: ProgressCallback) -> None:
        self._database, self._dataset, self._notes, self._progress = database, dataset, notes, progress

    def find_blurry(self) -> list[AuditFinding]:
        sharpness, _, contrast = self._quality
        sizes = self._dataset.sizes
        thresholds = np.where(sizes.max(axis=1) < _SMALL_IMAGE_SIDE, _MIN_SMALL_IMAGE_SHARPNESS, _MIN_SHARPNESS)
        is_measurable = (sharpness > 0) & (contrast >= _MIN_CONTRAST) & (sizes.min(axis=1) >= _MIN_MEASURABLE_SIDE)
        mask = is_measurable & (sharpness < thresholds)
        return self._make_findings("blurry", mask, 1 - sharpness, lambda row: f"sharpness {sharpness[row]:.2f}")

    def find_dark(self) -> list[AuditFinding]:
        _, brightness, contrast = self._quality
        margins = brightness + contrast / 2
        return self._make_findings("dark", margins < _MIN_EXPOSURE_MARGIN, 1 - margins, self._format_exposure)

    def find_overexposed(self) -> list[AuditFinding]:
        _, brightness, contrast = self._quality
        mask = 1 - brightness + contrast / 2 < _MIN_EXPOSURE_MARGIN
        # Only the pixels distinguish clipped highlights from a white backdrop.
        rows = np.flatnonzero(~mask & (brightness > _MIN_CLIPPED_BRIGHTNESS)).tolist()
        for row, is_clipped in self._map_thumbnails(rows, lambda image: _has_clipped_highlights(image.preview)):
            mask[row] = is_clipped
        return self._make_findings("overexposed", mask, brightness, self._format_exposure)

    def find_low_information(self) -> list[AuditFinding]:
        contrast = self._quality[2]
        mask = contrast < _MIN_CONTRAST
        return self._make_findings("low_information", mask, 1 - contrast, lambda row: f"contrast {contrast[row]:.2f}")

    def find_odd_sizes(self) -> list[AuditFinding]:
        sizes = self._dataset.sizes
        if np.isfinite(sizes).all(axis=1).sum() < _MIN_SIZE_COUNT:
            raise CheckSkippedError(f"Fewer than {_MIN_SIZE_COUNT} images have a size to compare.")
        log_width, log_height = np.log(np.maximum(sizes, 1)).T
        deviations = np.maximum(*map(_measure_deviations, ((log_width + log_height) / 2, abs(log_width - log_height))))
        typical_size = "{:.0f} × {:.0f}".format(*np.nanmedian(sizes, axis=0))
        return self._make_findings(
            "odd_size",
            deviations > np.log(_ODD_SIZE_FACTOR),
            1 - np.exp(-deviations),
            lambda row: f"{sizes[row, 0]:.0f} × {sizes[row, 1]:.0f}, where the median is {typical_size}",
        )

    @cached_property
    def _quality(self) -> Float64Array:
        """The columns of `cbir_quality`: (3, images). A missing row is computed from the thumbnail, or else NaN."""
        rows = fetch_compatible_rows(self._database, load_query("audit", "select_quality"))
        stored, unknown = {image_id: values for image_id, *values in rows}, [np.nan] * len(ImageQuality._fields)
        quality = np.array([stored.get(image_id, unknown) for image_id in self._dataset.ids.tolist()], np.float64)
        missing_rows = np.flatnonzero(np.isnan(quality[:, 0])).tolist()
        for row, values in self._map_thumbnails(
            missing_rows, lambda image: measure_quality(image.preview, image.is_preview_downscaled)
        ):
            quality[row] = values
        remedy = "Ingest the files again to measure them."
        if (unmeasured_count := np.isnan(quality[:, 0]).sum()) == len(quality):
            raise CheckSkippedError(f"The images have neither stored measures nor thumbnails. {remedy}")
        if unmeasured_count:
            self._notes.append(
                f"Not checked for focus and exposure, for lack of a thumbnail: {unmeasured_count:,}. {remedy}"
            )
        return quality.T

    def _map_thumbnails[Result](
        self, rows: list[int], measure: Callable[[ImageInput], Result]
    ) -> Iterator[tuple[int, Result]]:
        """Yield each of the dataset's `rows` that has a valid thumbnail, with the result of `measure` on it."""

        def measure_thumbnail(thumbnail: tuple[bytes, int, int] | None) -> Result | None:
            with suppress(ImageError):
                if thumbnail:
                    jpeg, width, height = thumbnail
                    return measure(ImageInput(jpeg, is_thumbnail=True, original_side=max(width or 0, height or 0)))
            return None

        thumbnails = (read_thumbnail(self._database, self._dataset.ids.item(row)) for row in rows)
        for index, result in enumerate(map_in_threads(measure_thumbnail, thumbnails)):
            self._progress("Measuring thumbnails", index, len(rows))
            if result is not None:
                yield rows[index], result

    def _format_exposure(self, row: int) -> str:
        return "brightness {:.2f}, contrast {:.2f}".format(*self._quality[1:, row])

    def _make_findings(
        self, check: str, mask: BoolArray, scores: Float64Array, format_reason: Callable[[int], str]
    ) -> list[AuditFinding]:
        return [
            self._dataset.make_finding(check, self._dataset.ids.item(row), scores[row], format_reason(row))
            for row in np.flatnonzero(mask).tolist()
        ]


def _measure_deviations(values: Float64Array) -> Float64Array:
    """Return the distance of each of `values` from their median, or 0 if it is within Tukey's outer fences."""
    low, median, high = np.nanpercentile(values, [25, 50, 75])
    margin = _ODD_SIZE_RANGE_COUNT * (high - low)
    return np.where((values < low - margin) | (values > high + margin), abs(values - median), 0)


def _has_clipped_highlights(preview: Image.Image) -> bool:
    """Return True if much of the RGB `preview` is clipped, and not because it shows paper or a white backdrop.

    Overexposure clips one channel after another, so many clipped pixels are not white.
    A backdrop surrounds its subject.
    """
    red, green, blue = map(np.asarray, preview.split())
    is_clipped = np.maximum(np.maximum(red, green), blue) >= 248
    is_white = np.minimum(np.minimum(red, green), blue) >= 238
    border = np.concatenate([is_white[0], is_white[-1], is_white[:, 0], is_white[:, -1]])
    return bool(
        is_clipped.mean() > _MIN_CLIPPED_FRACTION
        and np.mean(is_clipped & ~is_white) > _MIN_PARTLY_CLIPPED_FRACTION
        and border.mean() < _MAX_BACKDROP_FRACTION
    )
