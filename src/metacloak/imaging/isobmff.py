"""Read what Pillow does not report from the boxes of HEIC, AVIF and JPEG 2000 files."""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

Box = tuple[bytes, memoryview]
"""A box's type and payload."""


def verify_boxes(content: bytes) -> None:
    """Raise `ValueError` if `mdat` is truncated: libheif fills missing tiles with green."""
    for box_type, _, end in _locate_boxes(memoryview(content)):
        if box_type == b"mdat" and end > len(content):
            raise ValueError("the mdat box extends past the end of the file")


def read_heif_info(content: bytes) -> dict[str, Any]:
    """Return `Image.info` entries for the primary item, as opposed to a gain map or thumbnail."""
    info: dict[str, Any] = {}
    with suppress(LookupError, struct.error):
        for box_type, payload in _list_primary_properties(content):
            if box_type == b"colr" and bytes(payload[:4]) == b"nclx":
                # The decoder has already expanded the samples to full range.
                info.setdefault("cicp", (*struct.unpack_from(">HH", payload, 4), True))
            elif box_type == b"av1C":
                info.setdefault("bit_depth", {0x40: 10, 0x60: 12}.get(payload[2] & 0x60, 8))
    return info


def read_jp2_info(content: bytes) -> dict[str, Any]:
    """Return the `Image.info` entry for an embedded ICC profile, if there is one."""
    header = dict(_list_boxes(memoryview(content))).get(b"jp2h", memoryview(b""))
    for box_type, payload in _list_boxes(header):
        if box_type == b"colr" and bytes(payload[:1]) in (b"\x02", b"\x03"):
            return {"icc_profile": bytes(payload[3:])}
    return {}


def disable_exif_item(content: bytes) -> bytes:
    """Give the EXIF item an unknown type, so that decoders skip it. Offsets do not change."""
    return re.sub(rb"(?s)(infe\x02.{7}|infe\x03.{9})Exif", rb"\1skip", content, count=1)


def _locate_boxes(data: memoryview) -> Iterator[tuple[bytes, int, int]]:
    """Yield each box's type, and the start and declared end of its payload."""
    offset = 0
    while offset + 8 <= len(data):
        size, box_type = struct.unpack_from(">I4s", data, offset)
        start = offset + 8
        if size == 1:
            size, start = int.from_bytes(data[start : start + 8]), start + 8
        elif size == 0:
            size = len(data) - offset
        if size < 8:  # a vendor's trailer
            return
        offset += size
        yield box_type, start, offset


def _list_boxes(data: memoryview) -> list[Box]:
    return [(box_type, data[start:end]) for box_type, start, end in _locate_boxes(data)]


def _list_primary_properties(content: bytes) -> list[Box]:
    """Return the primary item's properties, followed by its first tile's if it is a grid."""
    meta = dict(_list_boxes(dict(_list_boxes(memoryview(content)))[b"meta"][4:]))
    item_ids = [int.from_bytes(meta[b"pitm"][4:])]
    if references := meta.get(b"iref"):
        for box_type, payload in _list_boxes(references[4:]):
            source_id, _, tile_id = struct.unpack_from(">IHI" if references[0] else ">HHH", payload)
            if box_type == b"dimg" and source_id == item_ids[0]:
                item_ids.append(tile_id)
    boxes = dict(_list_boxes(meta[b"iprp"]))
    properties, indices = _list_boxes(boxes[b"ipco"]), _parse_associations(boxes[b"ipma"])
    return [properties[i - 1] for item_id in item_ids for i in indices.get(item_id, []) if i]


def _parse_associations(ipma: memoryview) -> dict[int, list[int]]:
    """Map each item's ID to the 1-based indices of its properties."""
    entry = struct.Struct(">IB" if ipma[0] else ">HB")
    index_type, index_mask = ("H", 0x7FFF) if ipma[3] & 1 else ("B", 0x7F)
    associations, offset = {}, 8
    for _ in range(int.from_bytes(ipma[4:8])):
        item_id, count = entry.unpack_from(ipma, offset)
        indices = struct.Struct(f">{count}{index_type}")
        offset += entry.size
        associations[item_id] = [i & index_mask for i in indices.unpack_from(ipma, offset)]
        offset += indices.size
    return associations
