"""Times mean shift against OpenCV's, on one thread, with the same image size and window radius.

    python -m benchmarks.mean_shift DATA

Both start from the same 64-pixel RGB thumbnails, so sqlcbir's time includes the conversion to CIELUV. OpenCV uses a
square window and at most 5 iterations; sqlcbir uses a spherical window and at most 20.
"""

import json
import sys
import time
from pathlib import Path

import cv2

from sqlcbir.descriptors.mean_shift import find_modes
from sqlcbir.descriptors.ops.luv import convert_to_luv
from sqlcbir.descriptors.ops.resample import downscale_to_side
from sqlcbir.imaging.decode import decode_image

SIDE, RADIUS, COLOR_RADIUS = 64, 4, 16
ROUND_COUNT = 7


def time_mean_shift(data_directory):
    """Return the minimum CPU milliseconds per image of each implementation, and their ratio."""
    cv2.setNumThreads(1)
    images = [
        downscale_to_side(decode_image(path).pixels, SIDE)
        for path in sorted(Path(data_directory).glob("wang/*/*"))[::10]
    ]
    implementations = {
        "sqlcbir_ms": lambda image: find_modes(convert_to_luv(image), RADIUS, COLOR_RADIUS),
        "opencv_ms": lambda image: cv2.pyrMeanShiftFiltering(image, RADIUS, COLOR_RADIUS, maxLevel=0),
    }
    min_milliseconds = dict.fromkeys(implementations, float("inf"))
    for _ in range(ROUND_COUNT):
        for name, run in implementations.items():
            start = time.process_time()
            for image in images:
                run(image)
            min_milliseconds[name] = min(min_milliseconds[name], 1000 * (time.process_time() - start) / len(images))
    return {**min_milliseconds, "times_as_fast": min_milliseconds["opencv_ms"] / min_milliseconds["sqlcbir_ms"]}


if __name__ == "__main__":
    print(json.dumps(time_mean_shift(sys.argv[1]), indent=2))
