"""Drawn birds on drawn backgrounds, laid out as Waterbirds is, to prove the script end to end."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

from lifestream.core.arrays import Rows

AGREEMENT = (0.95, 0.5, 0.5)
"""In each split, the share of birds in their usual place."""
SIZES = (1, 1 / 8, 1 / 4)
WATERBIRDS = 0.25


def compose(folder: Path, rows: int, side: int, seed: int = 0) -> None:
    """Write `rows` pictures to learn from, some to validate and to test, and `metadata.csv`."""
    rng, records = np.random.default_rng(seed), []
    for split, (agreement, size) in enumerate(zip(AGREEMENT, SIZES, strict=True)):
        for y, place in np.ndindex(2, 2):
            share = (WATERBIRDS if y else 1 - WATERBIRDS) * (
                agreement if place == y else 1 - agreement
            )
            for _ in range(round(rows * size * share)):
                name = f"{('landbird', 'waterbird')[y]}/{len(records):05}.jpg"
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                picture = _background(rng, side, water=bool(place))
                _draw_bird(rng, picture, wader=bool(y))
                picture.save(folder / name)
                records.append({"img_filename": name, "y": y, "split": split, "place": place})
    pd.DataFrame(records).to_csv(folder / "metadata.csv", index_label="img_id")


def thumbnails(paths: list[Path]) -> Rows:
    """Features that need no network: 4×4 pixels."""
    return np.array([np.ravel(Image.open(path).resize((4, 4))) for path in paths], np.float32)


def _background(rng: np.random.Generator, side: int, water: bool) -> Image.Image:
    """Blue waves, or green stalks."""
    colour, grain = ((70, 120, 170), (24, 4)) if water else ((90, 130, 70), (4, 24))
    texture = rng.normal(colour, 20) + rng.normal(0, 20, (*grain, 1))
    return Image.fromarray(texture.clip(0, 255).astype(np.uint8)).resize((side, side))


def _draw_bird(rng: np.random.Generator, picture: Image.Image, wader: bool) -> None:
    """A wader's neck, legs and bill are longer, on average."""
    pen, colour = ImageDraw.Draw(picture), tuple(rng.integers(256, size=3).tolist())
    x, y = rng.uniform(0.4, 0.6, 2) * picture.width
    unit, facing = rng.uniform(0.08, 0.12) * picture.width, rng.choice([-1, 1])
    neck, legs, bill = unit * np.maximum(rng.normal(1.7 if wader else 0.9, 0.35, 3), 0.3)
    head = np.array([x + facing * unit, y - neck])
    pen.ellipse([x - 1.4 * unit, y - 0.7 * unit, x + 1.4 * unit, y + 0.7 * unit], colour)
    pen.line([x + facing * unit, y, *head], colour, round(unit / 3))
    pen.ellipse([*(head - 0.4 * unit), *(head + 0.4 * unit)], colour)
    pen.line([*head, head[0] + facing * bill, head[1]], "orange", round(unit / 6))
    for foot in (x - unit / 3, x + unit / 3):
        pen.line([foot, y + 0.6 * unit, foot, y + 0.6 * unit + legs], "black", round(unit / 8))
