"""Encode, name and write output images. A file of another origin is never replaced."""

import io
import os
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from metacloak.errors import InputError
from metacloak.files import (
    atomic_write,
    check_inputs_outside_output,
    ensure_writable,
    make_unique_name,
    normalize_filename,
)
from metacloak.imaging.containers import replace_metadata
from metacloak.imaging.metadata import MARKER_WINDOW_BYTES, has_opt_out_marker

_MAX_FILENAME_BYTES = 255
_IMAGE_EXTENSION = re.compile(  # a browser saves `.jpg_large` and `.jpg:orig`
    r"\.(jpe?g|jpe|jfif|mpo|a?png|webp|avif|hei[cf]|hif|tiff?|gif|bmp|jp2|j2k)([_:?].*)?",
    re.IGNORECASE,
)


class ImageFormat(NamedTuple):
    """An output file format and its encoder options."""

    name: str
    suffix: str
    options: dict[str, Any]
    max_side_length: int

    @property
    def is_lossy(self) -> bool:
        return self.name != "PNG"

    def encode(self, image: Image.Image, **options: Any) -> bytes:
        """Return a file with only the pixels of `image`, an sRGB tag and the opt-out tag.

        `options` override the format's encoder options.
        """
        return replace_metadata(self._encode_pixels(image, options), {})

    def decode(self, content: bytes) -> Image.Image:
        """Return the pixels of a file from `encode`, without Pillow's limit on their count."""
        Image.init()
        factory, _ = Image.OPEN[self.name]
        image = factory(io.BytesIO(content), "").copy()
        image.info = {}
        return image

    def encode_and_decode(self, image: Image.Image, **options: Any) -> Image.Image:
        """Return the pixels of `image` after encoding, with `options` over the format's own."""
        return self.decode(self._encode_pixels(image, options)) if self.is_lossy else image

    def _encode_pixels(self, image: Image.Image, options: dict[str, Any]) -> bytes:
        file = io.BytesIO()
        image.save(file, self.name, icc_profile=None, comment=None, **self.options | options)
        return file.getvalue()


_PNG_OPTIONS = {"compress_level": 3, "compress_type": zlib.Z_RLE}
"""A filtered photo has few long matches, so run-length matching is faster and no larger."""
FORMATS = {
    "png": ImageFormat("PNG", ".png", _PNG_OPTIONS, 2**31 - 1),
    "jpeg": ImageFormat("JPEG", ".jpg", {"quality": 92, "subsampling": "4:4:4"}, 65500),
    "webp": ImageFormat("WEBP", ".webp", {"quality": 92}, 16383),
}


def get_output_format(name: str, quality: int) -> ImageFormat:
    """Return the format `name` with its encoder at `quality`, which PNG ignores."""
    output_format = FORMATS[name]
    if not output_format.is_lossy:
        return output_format
    return output_format._replace(options=output_format.options | {"quality": quality})


def plan_output_paths(
    sources: Sequence[Path | None], output_directory: Path, suffix: str = ".png"
) -> list[Path]:
    """Return an output path for each input, validated before the optimization starts.

    Args:
        sources: The input files, with None for an image that has no file.
        output_directory: It need not exist.
        suffix: The extension of the output format.
    """
    output_directory = ensure_writable(output_directory)
    check_inputs_outside_output(output_directory, filter(None, sources))
    targets = [output_directory / name for name in make_output_names(sources, suffix)]
    for target in targets:
        if len(os.fsencode(target.name)) > _MAX_FILENAME_BYTES:
            raise InputError(
                f"The name {target.name} would be too long.", hint="Shorten the input's name."
            )
        if target.is_dir():
            raise InputError(f"The output path {target} is a directory.", hint="Move or rename it.")
    return targets


def make_output_names(sources: Sequence[Path | None], suffix: str = ".png") -> list[str]:
    """Return a distinct name that ends in `suffix` for each of `sources`, whatever their order.

    `a.jpg` becomes `a.png`, and an `a.webp` beside it becomes `a-2.png`.
    """
    stems = [
        _get_stem(path) if path else f"image-{number}" for number, path in enumerate(sources, 1)
    ]
    names = [stem + suffix for stem in stems]
    default_keys, used_keys = {normalize_filename(name) for name in names}, set[str]()
    input_names = [path.name if path else "" for path in sources]
    for index in sorted(range(len(sources)), key=input_names.__getitem__):
        if normalize_filename(names[index]) in used_keys:
            names[index] = make_unique_name(stems[index], suffix, default_keys | used_keys)
        used_keys.add(normalize_filename(names[index]))
    return names


def _get_stem(path: Path) -> str:
    """Remove only an image extension: the `.15` of `Photo at 10.15` is part of the name."""
    return path.stem if _IMAGE_EXTENSION.fullmatch(path.suffix) else path.name


def write_image_file(content: bytes, target: Path, overwrite: bool) -> Path:
    """Write `content` to `target`, or to a numbered name if that exists. Return the path.

    `overwrite` replaces only a file that this package wrote.
    """
    if os.path.lexists(target) and not (overwrite and is_marked_file(target)):
        names = {normalize_filename(path.name) for path in target.parent.iterdir()}
        target = target.with_name(make_unique_name(target.stem, target.suffix, names))
    with atomic_write(target) as file:
        file.write(content)
    return target


def is_marked(content: bytes) -> bool:
    """Return whether this package wrote the file `content`."""
    return has_opt_out_marker(content)


def is_marked_file(path: Path) -> bool:
    """Return whether `path` is a readable file that this package wrote. Reads only its ends."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(MARKER_WINDOW_BYTES)
                file.seek(max(0, path.stat().st_size - MARKER_WINDOW_BYTES))
                return is_marked(head + file.read())
    return False
