"""The demo's sample images: each scene type in each colour scheme, and edited copies of some."""

import os
from collections.abc import Callable
from pathlib import Path

from PIL import Image

from sqlcbir.drawing.scenes.canvas import SceneCanvas, parse_hex_colors
from sqlcbir.drawing.scenes.generators import SCENE_GENERATORS

_COLOR_SCHEMES = {
    "sunset": "5b2a86 f0616d ffd27d c4557a 2b1445",
    "ember": "8f2444 f2703c ffe08a d4573f 3a1024",
    "rose": "6f8fd0 f4b3c2 fff0cf a48cc4 2f3466",
    "noon": "2f7fd1 8cc8f0 eef8ff 3f8fd0 14304f",
    "spring": "3fa59a b8e6b0 fbfbd4 62a84e 12381f",
    "night": "070b2e 23307a 9aa4e8 2c3a80 0a0e2a",
    "gold": "3f9bd8 f7d79b fff2b8 e0923c 6a3320",
}
_EDITS_BY_SUFFIX: dict[str, Callable[[Image.Image], Image.Image]] = {
    "": Image.Image.copy,
    "-recoloured": lambda scene: Image.merge("RGB", scene.split()[::-1]),
    "-mirrored": lambda scene: scene.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "-turned": lambda scene: scene.transpose(Image.Transpose.ROTATE_270),
    "-small": lambda scene: scene.reduce(2),
}
_SUFFIXES_BY_IMAGE = {
    "mountains/sunset": ("-recoloured", "-mirrored", "-turned"),
    "sea/noon": ("-mirrored", "-small"),
    "dunes/gold": ("-small",),
    "flowers/ember": ("-recoloured", "-turned"),
}


def draw_samples(output_directory: Path) -> list[Path]:
    """Write the deterministic SCENE/SCHEME.jpg files below `output_directory`, and return their paths.

    Existing files are not overwritten.
    """
    files: list[Path] = []
    for scene_index, (scene_name, draw_scene) in enumerate(SCENE_GENERATORS.items()):
        (output_directory / scene_name).mkdir(parents=True, exist_ok=True)
        for scheme_index, (scheme, colors) in enumerate(_COLOR_SCHEMES.items()):
            name = f"{scene_name}/{scheme}"
            edits = {
                output_directory / f"{name}{suffix}.jpg": _EDITS_BY_SUFFIX[suffix]
                for suffix in ("", *_SUFFIXES_BY_IMAGE.get(name, ()))
            }
            files += edits
            if missing_files := [file for file in edits if not os.path.lexists(file)]:
                canvas = SceneCanvas(seed=(scene_index, scheme_index))
                draw_scene(canvas, *parse_hex_colors(colors))
                for file in missing_files:
                    edits[file](canvas.image.reduce(2)).save(file, quality=92, subsampling=0)
    return files
