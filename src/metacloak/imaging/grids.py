"""Grids of equal square images, in which generated samples are stored."""

from PIL import Image


def split_image_grid(grid: Image.Image, side_length: int) -> list[Image.Image]:
    """Return the squares of `side_length` pixels in `grid`, row by row."""
    return [
        grid.crop((left, top, left + side_length, top + side_length))
        for top in range(0, grid.height, side_length)
        for left in range(0, grid.width, side_length)
    ]
