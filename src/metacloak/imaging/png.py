"""Separate a PNG's pixel data from the metadata that Pillow rejects or does not parse."""

import re
import struct
import zlib
from contextlib import suppress
from typing import Any

_SIGNATURE_BYTES = 8
_MAX_METADATA_BYTES = 64 * 2**20
_PIXEL_CHUNKS = b"tRNS", b"acTL", b"fcTL", b"fdAT"
_COLOR_CHUNK_LENGTHS = {b"gAMA": 4, b"cHRM": 32, b"sRGB": 1}


def split_png(content: bytes) -> tuple[bytes, dict[str, Any]]:
    """Return a PNG without fallible metadata chunks, and the `Image.info` entries they held."""
    view = memoryview(content)
    parts, offset = [view[:_SIGNATURE_BYTES]], _SIGNATURE_BYTES
    info: dict[str, Any] = {}
    while offset + 12 <= len(content):
        length, chunk_type = struct.unpack_from(">I4s", content, offset)
        chunk = view[offset : offset + length + 12]
        offset += length + 12
        if chunk_type[:1].isupper() or chunk_type in _PIXEL_CHUNKS:
            parts.append(chunk)
        elif length == _COLOR_CHUNK_LENGTHS.get(chunk_type):
            if zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:]):
                parts.append(chunk)
        else:
            with suppress(ValueError, zlib.error):
                _parse_metadata(chunk_type, bytes(chunk[8:-4]), info)
        if chunk_type == b"IEND":
            break
    return b"".join(parts), info


def _parse_metadata(chunk_type: bytes, payload: bytes, info: dict[str, Any]) -> None:
    keyword, _, value = payload.partition(b"\0")
    if chunk_type == b"eXIf":
        info["exif"] = payload
    elif chunk_type == b"cICP":
        primaries, transfer, _matrix, full_range = payload
        info["cicp"] = primaries, transfer, bool(full_range)
    elif chunk_type == b"iCCP":
        info.setdefault("icc_profile", _decompress(value[1:]))
    elif keyword == b"XML:com.adobe.xmp":
        info["xmp"] = _decode_text(chunk_type, value)
    elif keyword == b"exif":
        info.setdefault("exif", _decode_text(chunk_type, value))
    elif keyword == b"Raw profile type exif":  # ImageMagick: a name, a length, hexadecimal lines
        *_, lines = _decode_text(chunk_type, value).split(b"\n", 3)
        digits = re.split(rb"[^0-9a-fA-F]", b"".join(lines.split()), maxsplit=1)[0]
        info.setdefault("exif", bytes.fromhex(digits[: len(digits) // 2 * 2].decode()))


def _decode_text(chunk_type: bytes, value: bytes) -> bytes:
    if chunk_type == b"zTXt":
        return _decompress(value[1:])
    if chunk_type == b"iTXt":
        _language, _translated_keyword, text = value[2:].split(b"\0", 2)
        return _decompress(text) if value[0] else text
    return value


def _decompress(data: bytes) -> bytes:
    return zlib.decompressobj().decompress(data, _MAX_METADATA_BYTES)
