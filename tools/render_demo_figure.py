"""Render the README's figure of a demo: `python tools/render_demo_figure.py DIRECTORY`."""

import json
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from metacloak.imaging.grids import split_image_grid

TILE_SIZE, CAPTION_HEIGHT, GAP = 112, 30, 24
INPUT_COUNT, SAMPLE_COUNT = 2, 5


def main(directory: Path) -> None:
    results = json.loads((directory / "results.json").read_text())
    size = (INPUT_COUNT + SAMPLE_COUNT) * TILE_SIZE + GAP, 2 * (TILE_SIZE + CAPTION_HEIGHT)
    canvas = Image.new("RGB", size, "white")
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(17)
    for row, group in enumerate(("clean", "protected")):
        inputs = [Image.open(path) for path in sorted((directory / group).iterdir())[:INPUT_COUNT]]
        grid = Image.open(directory / results["trials"][0][group]["runs"][0]["sheet"])
        samples = split_image_grid(grid, results["resolution"])[:SAMPLE_COUNT]
        top = row * (TILE_SIZE + CAPTION_HEIGHT)
        for left, caption, images in (
            (0, f"{group.capitalize()} photos", inputs),
            (INPUT_COUNT * TILE_SIZE + GAP, "What the miniature generates after training", samples),
        ):
            draw.text((left + 2, top + 6), caption, "black", font)
            for index, image in enumerate(images):
                corner = left + index * TILE_SIZE, top + CAPTION_HEIGHT
                canvas.paste(image.resize((TILE_SIZE, TILE_SIZE)), corner)
    canvas.save(Path(__file__).parents[1] / "docs/demo.png", optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
