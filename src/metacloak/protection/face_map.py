"""An image grid that shows where faces were detected, so that a user can spot a missed one."""

import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from metacloak.cache import compute_digest, get_cache_directory
from metacloak.faces.face import Face
from metacloak.files import atomic_write, make_private_directory

_TILE_SIZE, _CAPTION_HEIGHT, _MAX_COLUMN_COUNT = 400, 22, 5
_MAX_JPEG_SIDE = 65500


class FaceMap:
    """Collects a thumbnail of each output as it is written, never of an original."""

    def __init__(self) -> None:
        self._tiles: list[Image.Image] = []

    def add_image(self, protected: Image.Image, faces: Sequence[Face], name: str) -> None:
        """Add the image `protected` with a box around each of `faces`, captioned `name`."""
        reduced = protected.reduce(max(max(protected.size) // (2 * _TILE_SIZE), 1))
        thumbnail = ImageOps.contain(reduced.convert("RGB"), (_TILE_SIZE, _TILE_SIZE))
        scale, draw = thumbnail.width / protected.width, ImageDraw.Draw(thumbnail)
        for x, y, side, _ in faces:
            box = x - side / 2, y - side / 2, x + side / 2, y + side / 2
            draw.rectangle([scale * value for value in box], outline="lime", width=2)
        tile = Image.new("RGB", (_TILE_SIZE, _TILE_SIZE + _CAPTION_HEIGHT))
        tile.paste(thumbnail, (0, _CAPTION_HEIGHT))
        caption = f"faces: {len(faces)}  {name}".encode("ascii", "replace").decode()
        ImageDraw.Draw(tile).text((4, 3), caption, font_size=14)
        self._tiles.append(tile)

    def save(self, output_directory: Path) -> Path | None:
        """Replace the grid for `output_directory` in the cache. Return None if it is empty."""
        if not self._tiles:
            return None
        width, height = self._tiles[0].size
        column_count = max(
            min(len(self._tiles), _MAX_COLUMN_COUNT),
            math.ceil(len(self._tiles) / (_MAX_JPEG_SIDE // height)),
        )
        row_count = math.ceil(len(self._tiles) / column_count)
        grid = Image.new("RGB", (column_count * width, row_count * height))
        for index, tile in enumerate(self._tiles):
            grid.paste(tile, (index % column_count * width, index // column_count * height))
        name = compute_digest(output_directory.resolve())[:12]
        path = get_cache_directory() / "face-maps" / f"{name}.jpg"
        make_private_directory(path.parent)
        with atomic_write(path, private=True) as file:
            grid.save(file, "JPEG")
        return path
