"""Read the allow-listed rights fields of an image from XMP, IPTC, EXIF and PNG text."""

import io
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple
from xml.etree import ElementTree

from PIL import ExifTags, Image, TiffImagePlugin, TiffTags

from metacloak.imaging.decode import open_image
from metacloak.imaging.formats import PILLOW_PLUGINS

XMP_NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "xmpRights": "http://ns.adobe.com/xap/1.0/rights/",
}
DEFAULT_LANGUAGE = "x-default"
_LANGUAGE_ATTRIBUTE = "{http://www.w3.org/XML/1998/namespace}lang"
_NON_XML_CHARACTERS = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
_PHOTOSHOP_IPTC_RESOURCE = 0x0404
_IPTC_DATASET_HEADER = re.compile(rb"\x1c([\1-\x09])(.)(..)", re.DOTALL)
_JPEG2000_BOX_IDS = {
    "xmp": bytes.fromhex("be7acfcb97a942e89c71999491e3afac"),
    "iptc": bytes.fromhex("33c7a4d2b81d4723a0baf1a3e097ad38"),
    "exif": b"JpgTiffExif->JP2",
}


class RightsField(NamedTuple):
    """The XMP array type of one field, and its identifier in each other metadata standard."""

    array_type: str | None = None
    iptc_dataset: int | None = None
    exif_tag: int | None = None
    png_keyword: str | None = None


RIGHTS_FIELDS = {
    "dc:creator": RightsField("Seq", 80, ExifTags.Base.Artist, "Author"),
    "dc:rights": RightsField("Alt", 116, ExifTags.Base.Copyright, "Copyright"),
    "photoshop:Credit": RightsField(iptc_dataset=110),
    "xmpRights:UsageTerms": RightsField("Alt"),
    "xmpRights:WebStatement": RightsField(),
    "xmpRights:Marked": RightsField(),
}
"""The allow-list, by XMP property name."""


class RightsValue(NamedTuple):
    text: str
    language: str = DEFAULT_LANGUAGE


Rights = Mapping[str, list[RightsValue]]
"""The values of each field in `RIGHTS_FIELDS` that an image has."""


def read_rights(source: bytes | Image.Image) -> Rights:
    """Take each field from the first of XMP, IPTC, EXIF and PNG text that has it."""
    rights: dict[str, list[RightsValue]] = {}
    with warnings.catch_warnings(action="ignore"):
        image = _open_header(source) if isinstance(source, bytes) else source
        if image is None:
            return rights
        if isinstance(source, bytes) and image.format == "JPEG2000":
            image.info.update(_read_jpeg2000_boxes(source).items())
        # PNG text is read first, because that loads the metadata chunks after the pixel data.
        for read_fields in _read_png_text, _read_exif, _read_iptc, _read_xmp:
            with suppress(Exception):  # Pillow raises many types for a malformed block
                rights |= {name: values for name, values in read_fields(image).items() if values}
    return rights


def _open_header(content: bytes) -> Image.Image | None:
    """Open `content` with all of its metadata, or else with the blocks that are not damaged."""
    Image.init()
    for file_format, plugin_names in PILLOW_PLUGINS.items():
        # The factories skip the pixel limit of `Image.open`, which is below that of `InputImage`.
        for factory, accepts in (Image.OPEN[name] for name in plugin_names if name in Image.OPEN):
            if accepts and accepts(content[:16]) is True:
                with suppress(Exception):
                    return factory(io.BytesIO(content), "")
                with suppress(ValueError):
                    return open_image(content, file_format)
    return None


def _read_jpeg2000_boxes(content: bytes) -> dict[str, bytes]:
    """Return the payloads of the metadata `uuid` boxes, which Pillow ignores."""
    payloads = {}
    for name, box_id in _JPEG2000_BOX_IDS.items():
        if (offset := content.find(b"uuid" + box_id)) >= 4:
            box_end = offset - 4 + int.from_bytes(content[offset - 4 : offset])
            payloads[name] = content[offset + 4 + len(box_id) : box_end]
    return payloads


def _read_raw_profile(image: Image.Image, name: str) -> bytes:
    """Return a block from `image.info`, or from ImageMagick's hexadecimal PNG text chunk."""
    if text := image.info.get(f"Raw profile type {name}"):
        return bytes.fromhex(text.split("\n", 3)[-1])
    block = image.info.get(name, b"")
    return block.encode() if isinstance(block, str) else bytes(block)


def _read_xmp(image: Image.Image) -> Rights:
    packet = _read_raw_profile(image, "xmp") or image.getexif().get(ExifTags.Base.XMLPacket, b"")
    root = ElementTree.fromstring(packet.strip(b"\0 \r\n"))
    graph = next(root.iter(_expand_name("rdf:RDF")))
    rights: dict[str, list[RightsValue]] = {name: [] for name in RIGHTS_FIELDS}
    for description in graph:  # nested descriptions are about other documents
        for name, values in rights.items():
            values += _make_values([description.get(_expand_name(name))])
            for element in description.findall(_expand_name(name)):
                for entry in element.findall("*/rdf:li", XMP_NAMESPACES) or [element]:
                    text = entry.get(_expand_name("rdf:resource"), entry.text)
                    values += _make_values([text], entry.get(_LANGUAGE_ATTRIBUTE, DEFAULT_LANGUAGE))
    return rights


def _read_iptc(image: Image.Image) -> Rights:
    block = image.info.get("photoshop", {}).get(_PHOTOSHOP_IPTC_RESOURCE)
    if isinstance(image, TiffImagePlugin.TiffImageFile) and ExifTags.Base.IPTCNAA in image.tag_v2:
        # Photoshop declares these bytes as 32-bit integers.
        image.tag_v2.tagtype[ExifTags.Base.IPTCNAA] = TiffTags.UNDEFINED
        block = image.tag_v2[ExifTags.Base.IPTCNAA]
    block = block or _read_raw_profile(image, "iptc")
    names = {field.iptc_dataset: name for name, field in RIGHTS_FIELDS.items()}
    rights: dict[str, list[RightsValue]] = {}
    offset = 0
    while header := _IPTC_DATASET_HEADER.search(block, offset):
        offset = header.end() + int.from_bytes(header[3])
        if header[1] == b"\2" and (name := names.get(ord(header[2]))):
            text = _decode_text(block[header.end() : offset])
            rights[name] = rights.get(name, []) + _make_values([text])
    return rights


def _read_exif(image: Image.Image) -> Rights:
    exif, rights = image.getexif(), {}
    for name, field in RIGHTS_FIELDS.items():
        if field.exif_tag and (value := exif.get(field.exif_tag)):
            # Pillow decodes as Latin-1, but writers use UTF-8. NUL separates two copyrights.
            text = _decode_text(value.encode("latin-1") if isinstance(value, str) else value)
            rights[name] = _make_values(["; ".join(filter(str.strip, text.split("\0")))])
    return rights


def _read_png_text(image: Image.Image) -> Rights:
    chunks = getattr(image, "text", {})
    return {
        name: _make_values([chunks.get(field.png_keyword)]) for name, field in RIGHTS_FIELDS.items()
    }


def _expand_name(qualified_name: str) -> str:
    prefix, local_name = qualified_name.split(":")
    return f"{{{XMP_NAMESPACES[prefix]}}}{local_name}"


def _decode_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def _make_values(
    texts: Iterable[str | None], language: str = DEFAULT_LANGUAGE
) -> list[RightsValue]:
    cleaned_texts = (_NON_XML_CHARACTERS.sub("", text or "").strip() for text in texts)
    return [RightsValue(text, language) for text in cleaned_texts if text]
