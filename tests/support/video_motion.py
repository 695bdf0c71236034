"""Draws the frames of moving scenes, and opens a library for them."""

from contextlib import closing, contextmanager

import apsw
import numpy as np
from PIL import Image, ImageDraw

from tests.support.ingest_fixtures import PhotoLibrary


@contextmanager
def open_library(directory):
    (directory / "home/photos").mkdir(parents=True)
    with closing(apsw.Connection(str(directory / "home/photos.db"))) as connection:
        connection.pragma("synchronous", "off")
        yield PhotoLibrary(directory / "home", connection)


def draw_background(seed, size):
    """Return an image of overlapping shapes, which has keypoints."""
    random, image = np.random.default_rng(seed), Image.new("RGB", size, "gray")
    draw = ImageDraw.Draw(image)
    for _ in range(size[0] * size[1] // 500):
        corners = random.uniform((0, 0), size) + random.uniform(-30, 30, (3, 2))
        draw.polygon(corners.ravel().tolist(), tuple(random.integers(0, 256, 3).tolist()))
    return image


def make_moving_frames(camera_seed, motion_seed, frame_count=50):
    """Return the frames of a fixed camera, before which a subject follows a path that `motion_seed` determines."""
    background, subject = draw_background(camera_seed, (320, 240)), draw_background(1000, (70, 90))
    phases = np.random.default_rng(motion_seed).uniform(0, 6.28, 2)
    frames = []
    for index in range(frame_count):
        frame = background.copy()
        position = (125, 75) + (110, 65) * np.sin(phases + index * np.array([0.09, 0.14]))
        frame.paste(subject, tuple(position.astype(int).tolist()))
        frames.append(np.asarray(frame))
    return frames


def make_pan_frames(seed, frame_count=50):
    """Return the frames of a camera that pans by 3 pixels a frame."""
    scene = np.asarray(draw_background(seed, (320 + 3 * frame_count, 240)))
    return [scene[:, 3 * index : 3 * index + 320].copy() for index in range(frame_count)]
