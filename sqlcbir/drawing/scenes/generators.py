"""One generator per scene type.

Each draws on `canvas` with five `colors`: three for the sky from top to bottom, then the far and the near terrain.
"""

import math

import numpy as np

from sqlcbir.drawing.scenes.canvas import (
    BLACK,
    HEIGHT,
    WHITE,
    WIDTH,
    Point,
    RgbColor,
    SceneCanvas,
    mix_colors,
    offset_point,
)


def _draw_mountains(canvas: SceneCanvas, *colors: RgbColor) -> None:
    """Draw five mountain ranges behind a row of pines."""
    *sky, far, near = colors
    canvas.draw_sky(sky, 560)
    for layer in range(5):
        color = mix_colors(far, near, layer / 4.6)
        canvas.draw_hills(
            440 + 95 * layer, 70 - 8 * layer, [color, mix_colors(color, sky[-1], 0.42 - 0.08 * layer)], 0.5
        )
    for x in range(0, WIDTH, 27):
        canvas.draw_pine(
            x,
            HEIGHT + 10,
            canvas.sample_uniform(60, 120) + 150 * abs(2 * x / WIDTH - 1) ** 3,
            mix_colors(near, BLACK, 0.4),
        )


def _draw_sea(canvas: SceneCanvas, *colors: RgbColor) -> None:
    """Draw a sea with waves, the sun's reflection and two sailing boats."""
    *sky, far, near = colors
    horizon = canvas.sample_uniform(440, 540)
    sun_x, _ = canvas.draw_sky(sky, horizon)
    canvas.fill_band([mix_colors(far, sky[-1], 0.35), far, near], horizon)
    for _ in range(500):
        depth = canvas.sample_uniform(0, 1) ** 1.7
        y, length = horizon + depth * (HEIGHT - horizon), canvas.sample_uniform(10, 38) * (1 + 2.5 * depth)
        is_reflection = canvas.sample_uniform(0, 1) < 0.4
        x = canvas.random.normal(sun_x, 35 + 110 * depth) if is_reflection else canvas.sample_uniform(0, WIDTH)
        canvas.draw.ellipse(
            (x - length, y, x + length, y + 2 + 7 * depth), (*(sky[-1] if is_reflection else near), 150)
        )
    for size in 110, 280:
        x, y = canvas.sample_uniform(180, 1260), horizon + 0.9 * size
        sails = [(0, -1), (0.36, -0.14), (-0.42, -0.14), (-0.25, -0.58)]
        hull = [(-0.44, -0.1), (0.46, -0.11), (0.32, 0), (-0.34, 0)]
        for outline, color in (sails, WHITE), (hull, mix_colors(near, BLACK, 0.5)):
            canvas.draw.polygon([(x + size * dx, y + size * dy) for dx, dy in outline], color)


def _draw_forest(canvas: SceneCanvas, *colors: RgbColor) -> None:
    """Draw five hills covered with pines."""
    *sky, far, near = colors
    canvas.draw_sky(sky, 450)
    for layer in range(5):
        color = mix_colors(mix_colors(far, sky[-1], 0.4), near, layer / 4)
        hillside = canvas.draw_hills(370 + 145 * layer, 45, [color, mix_colors(color, sky[-1], 0.5 - 0.12 * layer)])
        for x, y in hillside[:: 2 + 2 * layer]:
            canvas.draw_pine(x, y + 25, canvas.sample_uniform(0.55, 1.2) * (85 + 24 * layer + 11 * layer**2), color)


def _draw_dunes(canvas: SceneCanvas, *colors: RgbColor) -> None:
    """Draw four sand dunes."""
    *sky, far, near = colors
    canvas.draw_sky(sky, 560)
    for layer in range(4):
        lit_color = mix_colors(sky[-1], far, 0.25 + 0.12 * layer)
        canvas.draw_hills(500 + 115 * layer, 30 + 12 * layer, [lit_color, mix_colors(far, near, 0.12 * layer)], 0.2)


def _draw_skyline(canvas: SceneCanvas, *colors: RgbColor) -> None:
    """Draw three rows of buildings with lit windows."""
    *sky, far, near = colors
    canvas.draw_sky(sky, 800)
    for layer, max_height in enumerate((560, 480, 300)):
        left = -20
        while left < WIDTH:
            right, top = (
                left + 22 * int(canvas.sample_uniform(3, 7)),
                int(HEIGHT - 90 - max_height * canvas.sample_uniform(0.3, 1)),
            )
            canvas.draw.rectangle((left, top, right + 12, HEIGHT), mix_colors(far, near, 0.2 + 0.4 * layer))
            for x, y in ((x, y) for x in range(left + 12, right, 22) for y in range(top + 16, HEIGHT, 30)):
                if canvas.sample_uniform(0, 1) < 0.2 * layer:
                    canvas.draw.rectangle((x, y, x + 9, y + 13), sky[-1])
            left = right + int(canvas.sample_uniform(14, 50))


def _draw_balloons(canvas: SceneCanvas, *colors: RgbColor) -> None:
    """Draw five striped hot-air balloons above a hill."""
    *sky, far, near = colors
    canvas.draw_sky(sky, 860)
    canvas.draw_hills(860, 30, [far, near])
    profile = [*((math.sin(angle), -math.cos(angle)) for angle in np.linspace(0, 2.25, 26)), (0.5, 0.97), (0.2, 1.3)]
    for x, radius in zip(
        [*canvas.random.permutation([150, 400, 1040, 1290]), 720], (34, 52, 74, 108, 195), strict=True
    ):
        y = canvas.sample_uniform(radius + 60, 760 - 2.1 * radius)
        seam_offsets = np.sin(np.linspace(-math.pi / 2, math.pi / 2, 10))
        seams = [
            [(x + radius * dx * seam_offset, y + radius * dy) for dx, dy in profile] for seam_offset in seam_offsets
        ]
        for stripe in range(9):
            color = (near, WHITE, far)[abs(stripe - 4) % 3]
            canvas.fill_polygon([*seams[stripe], *reversed(seams[stripe + 1])], [color, mix_colors(color, near, 0.3)])
        canvas.draw.rectangle((x - 0.12 * radius, y + 1.4 * radius, x + 0.12 * radius, y + 1.6 * radius), near)


def _draw_flowers(canvas: SceneCanvas, *colors: RgbColor) -> None:
    """Draw five flowers on a background of leaves."""
    leaf, base, tip, far, near = colors
    canvas.fill_band([mix_colors(near, leaf, 0.4), near])
    for _ in range(46):
        root = canvas.sample_uniform(0, WIDTH), canvas.sample_uniform(0, HEIGHT + 100)
        _draw_petal(
            canvas,
            root,
            canvas.sample_uniform(-2.8, -0.3),
            260,
            mix_colors(near, leaf, canvas.sample_uniform(0.15, 0.8)),
        )
    main_center, petal_count = (
        (canvas.sample_uniform(570, 870), canvas.sample_uniform(420, 520)),
        int(canvas.sample_uniform(11, 18)),
    )
    outer_flowers = [
        (offset_point(main_center, 0.5 + index * math.pi / 2, 540), canvas.sample_uniform(110, 190))
        for index in range(4)
    ]
    for center, radius in [*outer_flowers, (main_center, 340)]:
        for ring, ring_scale in enumerate((1, 0.84, 0.62)):
            for petal in range(petal_count):
                color = mix_colors(base, tip, 0.4 * ring + canvas.sample_uniform(0, 0.15))
                _draw_petal(canvas, center, (petal + ring / 2) * math.tau / petal_count, radius * ring_scale, color)
        canvas.draw_glow(center, 0.7 * radius, far)
        canvas.draw.circle(center, 0.2 * radius, near)


def _draw_petal(canvas: SceneCanvas, root: Point, angle: float, length: float, color: RgbColor) -> None:
    """Draw a petal or a leaf from `root` in the direction `angle`, with one half shaded."""
    for side, half_color in (1, color), (-1, mix_colors(color, BLACK, 0.08)):
        steps = [(t * length, 0.15 * side * length * math.sin(math.pi * t**1.5)) for t in np.linspace(0, 1, 17)]
        canvas.draw.polygon(
            [offset_point(offset_point(root, angle, axial), angle + math.pi / 2, lateral) for axial, lateral in steps],
            half_color,
        )


def _draw_mosaic(canvas: SceneCanvas, *colors: RgbColor) -> None:
    """Draw a grid of square tiles, each with a triangle or concentric quarter circles."""
    side = 240
    for left, top in ((left, top) for left in range(0, WIDTH, side) for top in range(0, HEIGHT, side)):
        background, foreground, accent = (colors[index] for index in canvas.random.permutation(len(colors))[:3])
        corners = [(left, top), (left + side, top), (left + side, top + side), (left, top + side)]
        canvas.draw.polygon(corners, background)
        motif, corner_index = canvas.random.integers(4, size=2).tolist()
        x, y = corners[corner_index]
        if not motif:
            canvas.draw.polygon(corners[:corner_index] + corners[corner_index + 1 :], foreground)
        for radius, color in ((side, foreground), (0.62 * side, background), (0.36 * side, accent))[:motif]:
            canvas.draw.pieslice(
                (x - radius, y - radius, x + radius, y + radius), 90 * corner_index, 90 * corner_index + 90, color
            )


# The keys are the demo's directory names. The order determines each scene's random seed.
SCENE_GENERATORS = {
    "mountains": _draw_mountains,
    "sea": _draw_sea,
    "forests": _draw_forest,
    "dunes": _draw_dunes,
    "skylines": _draw_skyline,
    "balloons": _draw_balloons,
    "flowers": _draw_flowers,
    "mosaics": _draw_mosaic,
}
