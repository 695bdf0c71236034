"""The canvas and the drawing primitives of the sample scenes."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageColor, ImageDraw

# Scenes are drawn at this size and downscaled by 2, which antialiases their edges.
WIDTH, HEIGHT = 1440, 960

RgbColor = tuple[int, ...]
Point = tuple[float, float]
WHITE, BLACK = (255, 255, 255), (0, 0, 0)


def parse_hex_colors(hex_codes: str) -> list[RgbColor]:
    """Parse `hex_codes`, a space-separated list of "rrggbb" values."""
    return [ImageColor.getrgb(f"#{code}") for code in hex_codes.split()]


def mix_colors(first: RgbColor, second: RgbColor, fraction: float) -> RgbColor:
    """Interpolate linearly from `first` (`fraction` 0) to `second` (`fraction` 1)."""
    return tuple(round(a + (b - a) * fraction) for a, b in zip(first, second, strict=True))


def offset_point(origin: Point, angle: float, distance: float) -> Point:
    """Return the point `distance` pixels from `origin` in the direction `angle`, in radians."""
    return origin[0] + distance * math.cos(angle), origin[1] + distance * math.sin(angle)


class SceneCanvas:
    """An RGB image with a random generator seeded by `seed`. Coordinates are in pixels."""

    def __init__(self, seed: Sequence[int]) -> None:
        self.random = np.random.default_rng(seed)
        self.image = Image.new("RGB", (WIDTH, HEIGHT))
        self.draw = ImageDraw.Draw(self.image, "RGBA")

    def sample_uniform(self, low: float, high: float) -> float:
        """Return a uniform random number in [`low`, `high`)."""
        return float(self.random.uniform(low, high))

    def fill_polygon(self, outline: Sequence[Point], colors: Sequence[RgbColor]) -> None:
        """Fill the polygon `outline` with a vertical gradient through `colors`."""
        points = np.array(outline)
        left, top = np.floor(points.min(axis=0)).astype(int).tolist()
        size = tuple((np.ceil(points.max(axis=0)).astype(int) - (left, top) + 1).tolist())
        mask = Image.new("1", size)
        ImageDraw.Draw(mask).polygon((points - (left, top)).ravel().tolist(), 1)
        stops = Image.fromarray(np.array([[color] for color in colors], np.uint8))
        column = stops.resize((1, size[1]), Image.Resampling.BILINEAR, (0, 0.5, 1, len(colors) - 0.5))
        self.image.paste(column.resize(size, Image.Resampling.NEAREST), (left, top), mask)

    def fill_band(self, colors: Sequence[RgbColor], top: float = 0, bottom: float = HEIGHT) -> None:
        """Fill the full width from `top` to `bottom` with a vertical gradient through `colors`."""
        self.fill_polygon([(0, top), (WIDTH, top), (WIDTH, bottom), (0, bottom)], colors)

    def draw_glow(self, center: Point, radius: float, color: RgbColor) -> None:
        """Draw a radial gradient of `color` around `center` that becomes transparent at `radius`."""
        axis, side = np.linspace(-1, 1, 96), round(2 * radius)
        falloff = (220 * np.maximum(1 - np.hypot(axis, axis[:, None]), 0) ** 2).astype(np.uint8)
        mask = Image.fromarray(falloff).resize((side, side), Image.Resampling.BILINEAR)
        self.image.paste(color, (round(center[0] - radius), round(center[1] - radius)), mask)

    def draw_sky(self, colors: Sequence[RgbColor], horizon: float) -> Point:
        """Draw a gradient through `colors` down to `horizon`, with clouds and a sun. Return the sun's centre."""
        self.fill_band(colors, bottom=horizon)
        self.fill_band([colors[-1]] * 2, top=horizon)
        sun = self.sample_uniform(250, 1190), horizon * self.sample_uniform(0.3, 0.6)
        self.draw_glow(sun, 430, colors[-1])
        self.draw.circle(sun, self.sample_uniform(45, 75), mix_colors(colors[-1], WHITE, 0.6))
        for _ in range(9):
            x, y = self.sample_uniform(-100, WIDTH), self.sample_uniform(60, 0.6 * horizon)
            self.draw.rounded_rectangle((x, y, x + self.sample_uniform(120, 330), y + 23), 12, (*colors[-1], 85))
        return sun

    def draw_hills(
        self, base_y: float, amplitude: float, colors: Sequence[RgbColor], roughness: float = 0
    ) -> list[Point]:
        """Draw terrain whose skyline oscillates around `base_y`, and return the skyline's points.

        The skyline is a sum of five sine octaves. The first has `amplitude`; each next one is `roughness` times the
        last.
        """
        normalized_x, elevation = np.linspace(0, 1, 161), np.zeros(161)
        for octave in range(5):
            frequency = self.sample_uniform(0.9, 1.9) * 2.1**octave
            elevation += roughness**octave * np.sin(math.tau * (frequency * normalized_x + self.sample_uniform(0, 1)))
        skyline = list(zip((WIDTH * normalized_x).tolist(), (base_y + amplitude * elevation).tolist(), strict=True))
        bottom = base_y + 2 * amplitude + 230
        self.fill_polygon([*skyline, (WIDTH, bottom), (0, bottom)], colors)
        return skyline

    def draw_pine(self, x: float, y: float, height: float, color: RgbColor) -> None:
        """Draw a pine tree of `height` with its base at (`x`, `y`)."""
        for tier in range(1, 7):
            half_width, tier_bottom = height * tier / 28, y - height * (1 - tier / 6)
            self.draw.polygon(
                [
                    (x, max(y - height, tier_bottom - 0.4 * height)),
                    (x + half_width, tier_bottom),
                    (x - half_width, tier_bottom),
                ],
                color,
            )
