"""Identify a file's format from its content, independently of its extension."""

import re
import warnings
from contextlib import suppress
from pathlib import Path

from PIL import Image
from PIL.ExifTags import Base

VIDEO = "video"
RAW = "RAW file"
PILLOW_PLUGINS = {
    "JPEG": ["JPEG"],
    "PNG": ["PNG"],
    "WebP": ["WEBP"],
    "AVIF": ["AVIF"],
    "HEIC": ["AVIF", "HEIF"],  # the generic brands mif1 and msf1 may hold either codec
    "TIFF": ["TIFF"],
    "JPEG 2000": ["JPEG2000"],
    "GIF": ["GIF"],
    "BMP": ["BMP"],
}
"""The Pillow plugins that decode each supported format."""

_SIGNATURES = {  # the first match wins
    RAW: rb"II\*\0.{4}CR\x02|.{4}ftypcrx |FUJIFILMCCD-RAW|IIR[OS]\x08\0|IIU\0|II.{4}HEAPCCDR",
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WebP": rb"RIFF.{4}WEBP",
    "AVIF": rb".{4}ftypavi[fs]",
    "HEIC": rb".{4}ftyp(.{4}){0,8}(hei[cxms]|hev[cxms]|m[is]f1)",
    "TIFF": rb"II[*+]\0|MM\0[*+]|II\0\*|MM\*\0",
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "JPEG XL": rb"\0\0\0\x0cJXL |\xff\x0a",
    "JPEG XR": rb"II\xbc\x01",
    "Photoshop": rb"8BPS\0",
    "GIMP XCF": rb"gimp xcf ",
    "OpenEXR": rb"v/1\x01",
    "Radiance HDR": rb"#\?(RADIANCE|RGBE)",
    "Netpbm": rb"P[1-6]\s+(#[^\n]*\n\s*)*\d+\s+\d+\s",
    VIDEO: rb".{4}ftyp(?!M4[ABP])|\0.{3}(moov|mdat|wide)|\x1aE\xdf\xa3|RIFF.{4}AVI |\0\0\x01\xba",
}
_SIGNATURE_BYTES = 128
_SENSOR_PHOTOMETRICS = 32803, 34892  # color filter array, LinearRaw


def identify_format(path: Path) -> str | None:
    """Return an image format's name, `VIDEO`, `RAW`, or None for any other or unreadable file."""
    with suppress(OSError), path.open("rb") as file:
        header = file.read(_SIGNATURE_BYTES)
        for name, signature in _SIGNATURES.items():
            if re.match(signature, header, re.DOTALL):
                return RAW if name == "TIFF" and _is_raw_tiff(path) else name
    return None


def is_image_file(path: Path) -> bool:
    """Return whether `path` has the signature of an image format, supported or not."""
    return identify_format(path) not in (None, VIDEO, RAW)


def _is_raw_tiff(path: Path) -> bool:
    """Detect TIFF-based RAW files, of which Pillow would decode only the thumbnail."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        tags = Image.Exif()
        tags.load_from_fp(file)
        is_thumbnail = tags.get(Base.NewSubfileType) == 1 and Base.SubIFDs in tags
        return is_thumbnail or tags.get(Base.PhotometricInterpretation) in _SENSOR_PHOTOMETRICS
    return False
