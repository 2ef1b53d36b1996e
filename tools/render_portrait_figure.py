"""Render the README's portrait: `python tools/render_portrait_figure.py DIRECTORY [OPTION...]`.

The options go to `metacloak protect`. Cloaks that are already in DIRECTORY are reused.
"""

import subprocess
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from skimage.data import astronaut

CROP_BOX = 75, 0, 375, 300
CAPTION_HEIGHT, GAP = 28, 8


def main(directory: Path, options: list[str]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    paths = {"Original": directory / "astronaut.png"}
    Image.fromarray(astronaut()).save(paths["Original"])
    for level in "medium", "high":
        output = directory / level
        command = [sys.executable, "-m", "metacloak", "protect", paths["Original"], "-o", output]
        subprocess.run(
            [*command, "--preset=instant", f"--visibility={level}", *options], check=True
        )
        paths[f"instant, {level} visibility"] = output / "astronaut.png"
    side = CROP_BOX[2] - CROP_BOX[0]
    canvas = Image.new("RGB", (len(paths) * (side + GAP) - GAP, side + CAPTION_HEIGHT), "white")
    for index, (caption, path) in enumerate(paths.items()):
        left = index * (side + GAP)
        ImageDraw.Draw(canvas).text((left + 2, 4), caption, "black", ImageFont.load_default(17))
        canvas.paste(Image.open(path).crop(CROP_BOX), (left, CAPTION_HEIGHT))
    canvas.save(Path(__file__).parents[1] / "docs/portrait.png", optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
