"""Read an image as it is displayed: upright, in sRGB, and without metadata."""

import copy
import threading
import warnings
from collections.abc import Generator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from PIL import Image
from PIL.ExifTags import Base

from metacloak.cache import compute_digest
from metacloak.errors import InputError
from metacloak.imaging.color import convert_to_srgb, is_fully_transparent, list_color_notices
from metacloak.imaging.decode import (
    count_images,
    open_image,
    translate_decoder_errors,
    verify_image,
)
from metacloak.imaging.formats import PILLOW_PLUGINS, RAW, VIDEO, identify_format
from metacloak.imaging.writer import ImageFormat, is_marked

MAX_PIXELS = 250_000_000
MIN_SIDE = 16
MAX_ASPECT_RATIO = 10

_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PILLOW_LIMIT_LOCK = threading.Lock()


class UnreadableImageError(InputError):
    """One image cannot be used.

    Attributes:
        name: The image's name in the message: its path, or `image-N` if it has no file.
        path: Its file, or None.
        reason: A clause without the name, such as `the file is empty`.
    """

    def __init__(
        self,
        message: str,
        *,
        hint: str | None = None,
        name: str = "",
        path: Path | None = None,
        reason: str = "",
    ) -> None:
        super().__init__(message, hint=hint)
        self.name, self.path, self.reason = name, path, reason


class TransparentImageError(UnreadableImageError):
    """The image has no visible pixel."""


class InputImage:
    """An input that is known to be readable.

    It holds the file's bytes rather than its pixels, so that a large set takes little memory and a
    file that is moved or edited during a long run does not matter.

    Attributes:
        name: The name in messages.
        path: The file that was read, or None for a PIL image.
        content: The file's bytes, or the upright sRGB pixels of a PIL image.
        size: The width and height of `load_pixels`.
        notices: Sentences for the user on what reading changed or omitted.
    """

    def __init__(self, source: Path | Image.Image, name: str) -> None:
        """Validate `source`, or raise an `UnreadableImageError` that calls it `name`."""
        self.name = name
        self.path = source if isinstance(source, Path) else None
        self.content: bytes | Image.Image
        self.notices: list[str] = []
        self._resized_size: tuple[int, int] | None = None
        self._flattens_alpha = False
        with _translate_read_errors(name, self.path):
            if isinstance(source, Image.Image):
                self.content = _decode_upright(source)
                self.size = self.content.size
                self._inspect_pixels(source)
            else:
                self._read_file(source)

    def _read_file(self, path: Path) -> None:
        self._format = _require_supported_format(path)
        self.content = path.read_bytes()
        with open_image(self.content, self._format) as image:
            _validate_header(image)
            width, height = verify_image(image, self.content)
            self.size = (height, width) if _get_orientation(image) >= 5 else (width, height)
            self._inspect_pixels(image)
            image_count = count_images(image)
        if image_count > 1:
            unit = "pages" if self._format == "TIFF" else "frames"
            selected = "primary one" if self._format == "HEIC" else "first"
            self.notices.append(
                f"{self.name} has {image_count} {unit}, of which only the {selected} is used."
            )

    def _inspect_pixels(self, image: Image.Image) -> None:
        if is_fully_transparent(image):
            raise TransparentImageError(
                f"{self.name} is fully transparent: it has no content.",
                name=self.name,
                path=self.path,
                reason="it is fully transparent",
            )
        self.notices += list_color_notices(image, self.name)

    @cached_property
    def digest(self) -> str:
        """A digest of the file, or of a PIL image's pixels."""
        return compute_digest(self.content)

    def get_digest_parts(self) -> list[object]:
        """Return all that determines `load_pixels`, for `compute_digest`."""
        if self._resized_size or self._flattens_alpha:
            return [self.content, self._resized_size, self._flattens_alpha]
        return [self.content]

    @property
    def is_cloaked(self) -> bool:
        """Whether the file is one that `protect` wrote."""
        return isinstance(self.content, bytes) and is_marked(self.content)

    def prepare_for_output(self, max_size: int | None, output_format: ImageFormat) -> InputImage:
        """Return a copy whose `load_pixels` gives the original as it can be written.

        Args:
            max_size: The limit on the long side in pixels, or None.
            output_format: JPEG has no alpha channel, so it puts the image on white.
        """
        scale = min(1, max_size / max(self.size)) if max_size else 1
        width, height = (round(side * scale) for side in self.size)
        description = f"{self.name} would be {width} x {height} px"
        if min(width, height) < MIN_SIDE:
            raise InputError(
                f"{description}, under the minimum of {MIN_SIDE} px a side.",
                hint="Raise `max_size`.",
            )
        if max(width, height) > output_format.max_side_length:
            raise InputError(
                f"{description}, too long for {output_format.name}.",
                hint=f"Shrink it with `max_size={output_format.max_side_length}`.",
            )
        prepared = copy.copy(self)
        prepared.size = width, height
        prepared._resized_size = prepared.size if scale < 1 else None
        prepared._flattens_alpha = output_format.name == "JPEG"
        return prepared

    def load_pixels(self) -> Image.Image:
        """Decode and return the upright sRGB image, in mode L, LA, RGB or RGBA."""
        if isinstance(self.content, Image.Image):
            pixels = self.content
        else:
            with (
                _translate_read_errors(self.name, self.path),
                open_image(self.content, self._format) as image,
            ):
                pixels = _decode_upright(image, self.content)
        if self._resized_size:
            pixels = pixels.resize(self._resized_size, Image.Resampling.LANCZOS, reducing_gap=3)
            clear_transparent_pixels(pixels)
        if self._flattens_alpha and pixels.has_transparency_data:
            background = Image.new(pixels.mode[:-1], pixels.size, "white")
            background.paste(pixels, mask=pixels)
            return background
        return pixels


def clear_transparent_pixels(image: Image.Image) -> None:
    """Set the transparent pixels of `image` to white, in place: editors keep erased colors."""
    if image.has_transparency_data:
        transparent_mask = image.getchannel("A").point([255] + [0] * 255)
        image.paste((255,) * (len(image.mode) - 1) + (0,), mask=transparent_mask)


@contextmanager
def _translate_read_errors(name: str, path: Path | None) -> Generator[None]:
    """Disable Pillow's size limit, and raise any failure as an `UnreadableImageError`."""
    with _PILLOW_LIMIT_LOCK, warnings.catch_warnings(action="ignore"):
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # decoders raise a dozen types, down to struct.error
            cause = getattr(error, "strerror", None) or " ".join(str(error).split())
            reason = cause or type(error).__name__
            message = f"{name} cannot be read: {reason}."
            raise UnreadableImageError(message, name=name, path=path, reason=reason) from error
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _require_supported_format(path: Path) -> str:
    with path.open("rb") as file:
        if not file.read(1):
            raise ValueError("the file is empty")
    file_format = identify_format(path)
    if file_format is None:
        *names, last_name = PILLOW_PLUGINS
        raise ValueError(f"it is not a {', '.join(names)} or {last_name} image, or is truncated")
    if file_format in (VIDEO, RAW):
        raise ValueError(f"it is a {file_format}")
    if file_format not in PILLOW_PLUGINS:
        decoder = ", for example with `djxl`" if file_format == "JPEG XL" else ""
        raise ValueError(f"{file_format} is not supported; convert it to PNG or JPEG{decoder}")
    if file_format in ("TIFF", "BMP"):  # uncompressed: reject gigabytes before reading them
        with translate_decoder_errors():
            image = Image.open(path, formats=PILLOW_PLUGINS[file_format])
        with image:
            _validate_header(image)
    return file_format


def _validate_header(image: Image.Image) -> None:
    if image.mode in ("I", "F"):
        raise ValueError("it has signed or 32-bit samples; save it with 8 or 16 unsigned bits")
    width, height = image.size
    size = f"it is {width} x {height} px"
    if width * height > MAX_PIXELS:
        raise ValueError(f"{size}, over the limit of {MAX_PIXELS // 10**6} MP")
    if min(width, height) < MIN_SIDE:
        raise ValueError(f"{size}, under the minimum of {MIN_SIDE} px a side")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(
            f"{size}, more than {MAX_ASPECT_RATIO} times as long as it is wide; crop it"
        )


def _get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of a loaded image, or 1 if it is absent or unparsable."""
    with suppress(Exception):
        orientation = image.getexif().get(Base.Orientation)
        if orientation in _TRANSPOSITIONS:
            return int(orientation)
    return 1


def _decode_upright(image: Image.Image, content: bytes = b"") -> Image.Image:
    _validate_header(image)
    with translate_decoder_errors():
        image.load()
    # `ImageOps.exif_transpose` also rewrites the EXIF block, which fails for many cameras.
    transposition = _TRANSPOSITIONS.get(_get_orientation(image))
    pixels = convert_to_srgb(image, content)
    clear_transparent_pixels(pixels)
    return pixels if transposition is None else pixels.transpose(transposition)
