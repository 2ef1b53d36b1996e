"""Extract the primary image from a JPEG file, and verify that its scans are complete."""

import re
from itertools import product

_SOI, _EOI = b"\xff\xd8", b"\xff\xd9"
_SOS, _COM = 0xDA, 0xFE
_SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAME = (0xC0, 0xC1), 0xC2
_APP_MARKERS = range(0xE0, 0xF0)
# Entropy-coded data contains 0xFF only before a stuffed zero, a fill byte or a restart marker.
_MARKER = re.compile(rb"\xff[^\x00\xff\xd0-\xd7]")
# The APPn payloads that affect color, orientation or the frame count.
_RELEVANT_METADATA = re.compile(
    rb"JFIF\0.{7}|Adobe.{7}|ICC_PROFILE\0..|Exif\0\0|MPF\0|http://ns\.adobe\.com/xap/1\.0/\0",
    re.DOTALL,
)
# libjpeg's warnings
_INCOMPLETE_SCAN = re.compile(r"premature end|instead of RST|bad Huffman code", re.IGNORECASE)
_DATA_AFTER_LAST_SCAN = "extraneous bytes before marker 0xd9"


def extract_jpeg(content: bytes, verify: bool) -> bytes:
    """Return the first image in `content`, with an end marker and no trailer or unused metadata.

    Raise `ValueError` if a scan is missing or, with `verify`, if one ends before its last block.
    """
    metadata: list[bytes] = []
    segments: list[bytes] = []
    unsent: set[tuple[int, int]] = set()  # (component, coefficient) pairs that no scan contains
    unrefined: set[tuple[int, int]] = set()  # pairs that lack their least significant bit
    component_count, progressive, offset = 0, False, len(_SOI)
    while True:
        match = _MARKER.search(content, offset)
        if match is None or match[0] == _EOI:
            # A progressive encoder may omit refinement scans, but then writes an end marker.
            if match is None or unsent or not component_count:
                raise ValueError("the JPEG data ends before its last scan")
            break
        start, marker = match.start(), match[0][1]
        offset = match.end() + max(2, int.from_bytes(content[start + 2 : start + 4]))
        segment = content[start:offset]
        if offset > len(content):
            raise ValueError("the JPEG data ends inside a segment")
        if marker in _APP_MARKERS or marker == _COM:
            if marker != _COM and _RELEVANT_METADATA.match(segment, 4):
                metadata.append(segment)
            continue
        if marker in (*_SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAME):
            component_count, progressive = segment[9], marker == _PROGRESSIVE_FRAME
            unsent = set(product(segment[10::3], range(64)))
            unrefined = set(unsent)
        if marker != _SOS:
            segments.append(segment)
            continue
        if not component_count:  # lossless or arithmetic coding
            return content
        if not progressive:  # some cameras write zeros here, and libjpeg's warning ends `verify`
            segment = segment[:-3] + bytes([0, 63, 0])
        first_index, last_index, approximation = segment[-3:]
        coefficients = set(product(segment[5:-3:2], range(first_index, last_index + 1)))
        unsent -= coefficients
        if approximation & 0x0F == 0:
            unrefined -= coefficients
        next_marker = _MARKER.search(content, offset)
        scan_end = next_marker.start() if next_marker else len(content)
        segments += segment, content[offset:scan_end]
        offset = scan_end
        if not unrefined:
            break
    if verify:
        is_terminated = content.startswith(_EOI, offset)
        _verify_scans(b"".join([_SOI, *segments]), component_count, is_terminated)
    return b"".join([_SOI, *metadata, *segments, _EOI])


def _verify_scans(stream: bytes, component_count: int, is_terminated: bool) -> None:
    """Decode at 1/8 scale for libjpeg's warnings: Pillow hides them and fills blocks with gray."""
    import simplejpeg  # deferred: it imports numpy

    if not is_terminated and stream.endswith(bytes(16)):
        stream = stream.rstrip(b"\0") + b"\0"  # an interrupted copy's zero fill decodes as blocks
    color_space = "CMYK" if component_count == 4 else "GRAY"
    try:
        simplejpeg.decode_jpeg(stream + _EOI, color_space, min_height=1, min_width=1, strict=True)
    except ValueError as error:
        # Other warnings leave the pixels intact but stop the decoder, so they verify nothing.
        is_unverified = not is_terminated and _DATA_AFTER_LAST_SCAN not in str(error)
        if is_unverified or _INCOMPLETE_SCAN.search(str(error)):
            raise ValueError("a JPEG scan ends before its last block") from error
