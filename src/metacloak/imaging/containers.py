"""Replace the metadata of an encoded PNG, JPEG or WebP file without encoding its pixels again.

Pillow has no such operation. Only files that this package encoded are supported.
"""

import io
import struct
import zlib
from collections.abc import Iterator

from PIL import JpegImagePlugin, WebPImagePlugin

from metacloak.imaging.metadata import build_exif, build_srgb_profile, build_xmp
from metacloak.imaging.rights import Rights

_PNG_SIGNATURE, _JPEG_SIGNATURE = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
_PNG_HEADER_CHUNK_BYTES = 25
_JFIF_HEADER = b"JFIF\0\x01\x01\0\0\x01\0\x01\0\0"
_WEBP_ICC_FLAG, _WEBP_ALPHA_FLAG, _WEBP_EXIF_FLAG, _WEBP_XMP_FLAG = 0x20, 0x10, 0x08, 0x04


def extract_image_data(content: bytes) -> bytes:
    """Return the segments of `content` that define its pixels."""
    if content.startswith(_PNG_SIGNATURE):
        chunks = _iter_png_chunks(content)
        return b"".join(chunk for chunk in chunks if chunk[4:8] in (b"IHDR", b"IDAT", b"IEND"))
    if content.startswith(_JPEG_SIGNATURE):
        offset = len(_JPEG_SIGNATURE)
        while b"\xff\xe0" <= content[offset : offset + 2] <= b"\xff\xef":  # APP0 to APP15
            offset += 2 + int.from_bytes(content[offset + 2 : offset + 4])
        return content[offset:]
    chunks = _iter_riff_chunks(content)
    return b"".join(chunk for chunk in chunks if chunk[:4] in (b"ALPH", b"VP8 "))


def replace_metadata(content: bytes, rights: Rights, fingerprint: str | None = None) -> bytes:
    """Return `content` with an sRGB tag, the opt-out tag, `rights` and `fingerprint` alone."""
    xmp, exif = build_xmp(rights, fingerprint), build_exif(rights)
    if content.startswith(_PNG_SIGNATURE):
        return _build_png(content, xmp, exif)
    if content.startswith(_JPEG_SIGNATURE):
        return _build_jpeg(content, xmp, exif)
    return _build_webp(content, xmp, exif)


def _build_png(content: bytes, xmp: bytes, exif: bytes) -> bytes:
    image_data = extract_image_data(content)
    parts = [_PNG_SIGNATURE, image_data[:_PNG_HEADER_CHUNK_BYTES]]
    chunks = {b"sRGB": b"\0", b"iTXt": b"XML:com.adobe.xmp\0\0\0\0\0" + xmp, b"eXIf": exif}
    for chunk_type, payload in chunks.items():
        if payload:
            checksum = zlib.crc32(chunk_type + payload)
            parts += [len(payload).to_bytes(4), chunk_type, payload, checksum.to_bytes(4)]
    return b"".join([*parts, image_data[_PNG_HEADER_CHUNK_BYTES:]])


def _build_jpeg(content: bytes, xmp: bytes, exif: bytes) -> bytes:
    is_grayscale = JpegImagePlugin.JpegImageFile(io.BytesIO(content)).mode == "L"
    segments = [
        (0xFFE0, b"", _JFIF_HEADER),
        (0xFFE1, b"Exif\0\0", exif),
        (0xFFE1, b"http://ns.adobe.com/xap/1.0/\0", xmp),
        (0xFFE2, b"ICC_PROFILE\0\x01\x01", build_srgb_profile(is_grayscale)),
    ]
    parts = [
        struct.pack(">HH", marker, 2 + len(identifier) + len(payload)) + identifier + payload
        for marker, identifier, payload in segments
        if payload
    ]
    return b"".join([_JPEG_SIGNATURE, *parts, extract_image_data(content)])


def _build_webp(content: bytes, xmp: bytes, exif: bytes) -> bytes:
    image = WebPImagePlugin.WebPImageFile(io.BytesIO(content))
    flags = _WEBP_ICC_FLAG | _WEBP_XMP_FLAG
    if image.mode == "RGBA":
        flags |= _WEBP_ALPHA_FLAG
    if exif:
        flags |= _WEBP_EXIF_FLAG
    canvas = b"".join((side - 1).to_bytes(3, "little") for side in image.size)
    parts = [
        _build_riff_chunk(b"VP8X", flags.to_bytes(4, "little") + canvas),
        _build_riff_chunk(b"ICCP", build_srgb_profile()),
        extract_image_data(content),
        _build_riff_chunk(b"EXIF", exif) if exif else b"",
        _build_riff_chunk(b"XMP ", xmp),
    ]
    return _build_riff_chunk(b"RIFF", b"".join([b"WEBP", *parts]))


def _build_riff_chunk(chunk_type: bytes, payload: bytes) -> bytes:
    return chunk_type + len(payload).to_bytes(4, "little") + payload + bytes(len(payload) % 2)


def _iter_png_chunks(content: bytes) -> Iterator[bytes]:
    offset = len(_PNG_SIGNATURE)
    while offset < len(content):
        end = offset + 12 + int.from_bytes(content[offset : offset + 4])
        yield content[offset:end]
        offset = end


def _iter_riff_chunks(content: bytes) -> Iterator[bytes]:
    offset = 12
    while offset < len(content):
        length = int.from_bytes(content[offset + 4 : offset + 8], "little")
        end = offset + 8 + length + length % 2
        yield content[offset:end]
        offset = end
