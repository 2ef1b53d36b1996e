import io

import cv2
import numpy as np
import pytest
from PIL import Image

from metacloak import InputError
from metacloak.imaging.reader import InputImage

EOI = b"\xff\xd9"
TRAILER = b"\0\0\x30\x0a\x17\0\0\0Motion_Panorama_MP4_000\xff\x63\xff\xda\xff\xc0SEFT"


@pytest.fixture(
    params=["baseline", "progressive", "restart", "gray", "cmyk", "rgb", "411", "zeroed SOS"]
)
def content(request):
    pixels = np.random.default_rng(0).integers(256, size=(96, 96, 3), dtype=np.uint8)
    if request.param == "411":
        options = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_411]
        return cv2.imencode(".jpg", pixels, options)[1].tobytes()
    options = {
        "progressive": {"progressive": True},
        "restart": {"restart_marker_rows": 1},
        "rgb": {"keep_rgb": True},
    }.get(request.param, {})
    mode = {"gray": "L", "cmyk": "CMYK"}.get(request.param, "RGB")
    Image.fromarray(pixels).convert(mode).save(buffer := io.BytesIO(), "JPEG", **options)
    encoded = buffer.getvalue()
    if request.param == "zeroed SOS":
        offset = encoded.index(b"\xff\xda") + 11
        return encoded[:offset] + bytes(3) + encoded[offset + 3 :]
    return encoded


def read_content(directory, content):
    (directory / "a.jpg").write_bytes(content)
    return InputImage(directory / "a.jpg", "a.jpg").load_pixels()


@pytest.mark.parametrize(
    "ending", [EOI, b"", TRAILER, EOI + TRAILER, bytes(500), b"junk" + EOI], ids=len
)
def test_complete_scans_are_decoded_with_any_ending(tmp_path, content, ending):
    expected = Image.open(io.BytesIO(content)).convert("RGB")
    actual = read_content(tmp_path, content[:-2] + ending).convert("RGB")
    assert actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize("ending", [EOI, b"", TRAILER, bytes(20_000)], ids=len)
@pytest.mark.parametrize("fraction", [0.5, 0.95])
def test_incomplete_scan_is_rejected_with_any_ending(tmp_path, content, ending, fraction):
    with pytest.raises(InputError, match="truncated"):
        read_content(tmp_path, content[: int(fraction * len(content))] + ending)


@pytest.mark.parametrize(
    ("content", "marker", "occurrence_count", "ending"),
    [
        ("restart", b"\xff\xd2", 1, EOI),
        ("progressive", b"\xff\xc4", 4, EOI),
        ("progressive", b"\xff\xc4", 9, b""),
    ],
    indirect=["content"],
)
def test_truncation_at_a_marker_is_rejected(tmp_path, content, marker, occurrence_count, ending):
    truncated = marker.join(content.split(marker)[:occurrence_count])
    with pytest.raises(InputError, match="truncated"):
        read_content(tmp_path, truncated + ending)


@pytest.mark.parametrize("content", ["progressive"], indirect=True)
def test_progressive_file_may_omit_refinement_scans(tmp_path, content):
    coarse = content[: content.rindex(b"\xff\xc4")] + EOI
    assert read_content(tmp_path, coarse).tobytes() == Image.open(io.BytesIO(coarse)).tobytes()
