"""Damaged or oversized metadata must not prevent decoding intact pixels."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from metacloak.imaging.reader import InputImage


def read_pixels(path):
    return np.asarray(InputImage(path, path.name).load_pixels())


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "heic"])
@pytest.mark.parametrize("header", [b"\0\x08\0\x01\x01\x12\0\x03", b"MM\0*\x7f\xff\xff\xff"])
def test_unparsable_exif_is_ignored(tmp_path, make_image, suffix, header):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[0x010F] = "Camera maker"
    make_image().save(path, exif=exif.tobytes(), dpi=(72, 72))
    expected, content = read_pixels(path), path.read_bytes()
    damaged = content.replace(b"MM\0*\0\0\0\x08", header)
    assert damaged != content
    path.write_bytes(damaged)
    assert np.array_equal(read_pixels(path), expected)


@pytest.mark.parametrize(
    ("marker", "payload"),
    [(0xE0, b"JFIF\0"), (0xED, b"Photoshop 3.0\08BIM\x04\x04"), (0xE2, b"MPF\0junk")],
)
def test_truncated_jpeg_metadata_segment_is_ignored(tmp_path, make_image, marker, payload):
    make_image().save(path := tmp_path / "a.jpg")
    expected, content = read_pixels(path), path.read_bytes()
    segment = struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload
    path.write_bytes(content[:2] + segment + content[2:])
    assert np.array_equal(read_pixels(path), expected)


@pytest.mark.parametrize(
    ("chunk_type", "payload", "checksum_error"),
    [
        (b"zTXt", b"Comment\0\0" + zlib.compress(bytes(2**21)), 0),
        (b"zTXt", b"Comment\0\x07junk", 0),
        (b"iTXt", b"XML:com.adobe.xmp\0\x01\0\0\0junk", 0),
        (b"tEXt", b"Comment\0text", 1),
        (b"pHYs", b"\0", 0),
        (b"gAMA", b"\0", 0),
        (b"gAMA", bytes(4), 0),
        (b"gAMA", struct.pack(">I", 100_000), 1),
        (b"cHRM", bytes(32), 0),
        (b"cICP", b"\x09", 0),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_invalid_png_chunk_is_ignored(tmp_path, make_image, chunk_type, payload, checksum_error):
    make_image().save(path := tmp_path / "a.png")
    checksum = zlib.crc32(chunk_type + payload) ^ checksum_error
    chunk = len(payload).to_bytes(4) + chunk_type + payload + checksum.to_bytes(4)
    content = path.read_bytes()
    path.write_bytes(content[:33] + chunk + content[33:])
    assert np.array_equal(read_pixels(path), make_image())


@pytest.mark.parametrize(
    ("keyword", "text"),
    [
        ("XML:com.adobe.xmp", " " * 2**21 + '<rdf:Description tiff:Orientation="3"/>'),
        ("Raw profile type exif", f"\nexif\n32\n{make_exif(3).hex()}\n$garbage"),
    ],
    ids=["long XMP", "EXIF with trailing garbage"],
)
@pytest.mark.parametrize("method", ["add_text", "add_itxt"])
def test_orientation_in_png_text_is_applied(tmp_path, make_image, keyword, text, method):
    chunks = PngImagePlugin.PngInfo()
    getattr(chunks, method)(keyword, text, zip=True)
    make_image().save(tmp_path / "a.png", pnginfo=chunks)
    assert np.array_equal(read_pixels(tmp_path / "a.png"), np.asarray(make_image())[::-1, ::-1])


def test_damaged_icc_profile_is_ignored_with_a_notice(tmp_path, make_image):
    make_image().save(tmp_path / "a.png", icc_profile=b"junk" * 40)
    photo = InputImage(tmp_path / "a.png", "a.png")
    assert np.array_equal(photo.load_pixels(), make_image())
    assert photo.notices == ["a.png has a damaged ICC profile, which was ignored."]
