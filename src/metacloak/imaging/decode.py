"""Open and decode an image file with Pillow, tolerating damaged metadata but not damaged pixels."""

import io
from collections.abc import Generator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import Base

from metacloak.imaging import isobmff
from metacloak.imaging.formats import PILLOW_PLUGINS
from metacloak.imaging.jpeg import extract_jpeg
from metacloak.imaging.png import split_png

with suppress(ImportError):
    import pillow_heif

    pillow_heif.register_heif_opener()

_MP_ENTRY_TAG = 0xB002
_TIFF_THUMBNAIL_OR_MASK = 0b101


@contextmanager
def translate_decoder_errors() -> Generator[None]:
    """Raise `ValueError` in place of any decoder's exception."""
    try:
        yield
    except UnidentifiedImageError as error:
        raise ValueError("its header is damaged or truncated") from error
    except Exception as error:
        raise ValueError(f"it is damaged or truncated ({str(error).strip()})") from error


def open_image(content: bytes, file_format: str) -> Image.Image:
    """Open `content` without decoding its pixels. `file_format` is a key of `PILLOW_PLUGINS`.

    `info["cicp"]` holds the ITU-T H.273 primaries, transfer and full-range flag, if declared.
    """
    Image.init()
    plugins = [name for name in PILLOW_PLUGINS[file_format] if name in Image.OPEN]
    info: dict[str, Any] = {}
    try:
        with translate_decoder_errors():
            if file_format == "JPEG":
                content = extract_jpeg(content, verify=False)
            elif file_format == "PNG":
                content, info = split_png(content)
            elif file_format == "JPEG 2000":
                info = isobmff.read_jp2_info(content)
            elif "AVIF" in plugins:
                isobmff.verify_boxes(content)
                info = isobmff.read_heif_info(content)
            try:
                image = Image.open(io.BytesIO(content), formats=plugins)
            except Exception:
                if "AVIF" not in plugins:
                    raise
                image = Image.open(io.BytesIO(isobmff.disable_exif_item(content)), formats=plugins)
    except ValueError as error:
        if file_format == "HEIC" and "HEIF" not in plugins:
            message = "HEIC needs the `heic` extra, which `pip install pillow-heif` adds"
            raise ValueError(message) from error
        raise
    image.info.update(info)
    return image


def verify_image(image: Image.Image, content: bytes) -> tuple[int, int]:
    """Decode `image`, which was opened from `content`, and return its stored size.

    A JPEG is decoded at reduced scale. Raise `ValueError` if the pixel data is incomplete.
    """
    with translate_decoder_errors():
        if image.format not in ("JPEG", "MPO"):
            image.load()
            return image.size
        extract_jpeg(content, verify=True)
        size = image.size
        image.draft(None, (1, 1))
        image.load()
        return size


def count_images(image: Image.Image) -> int:
    """Count pages or frames, excluding thumbnails, masks and gain maps. May seek `image`."""
    image_count = 1
    with suppress(Exception):  # damage after the first image does not affect it
        if image.format == "MPO":
            entries = getattr(image, "mpinfo", {})[_MP_ENTRY_TAG][1:]
            image_count += sum("Multi-Frame" in e["Attribute"]["MPType"] for e in entries)
        elif image.format == "TIFF":
            for index in count(1):  # ends with EOFError
                image.seek(index)
                subfile_type = getattr(image, "tag_v2", {}).get(Base.NewSubfileType, 0)
                if not subfile_type & _TIFF_THUMBNAIL_OR_MASK:
                    image_count += 1
        else:
            image_count = getattr(image, "n_frames", 1)
    return image_count
