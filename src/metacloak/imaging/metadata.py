"""Build the XMP, EXIF and ICC blocks of an output file, and recognise such a file."""

import re
import struct
from functools import cache
from html import escape

from PIL import Image, ImageCms

from metacloak.imaging.rights import RIGHTS_FIELDS, XMP_NAMESPACES, Rights, RightsValue

MAX_XMP_BYTES = 65_000
"""The limit for every format, from the size of one JPEG segment."""
MARKER_WINDOW_BYTES = 2**17
"""The XMP packet lies within this distance of the file's start or, in WebP, its end."""

# Every release starts its XMP packet with these bytes, which identify its output files.
_OPT_OUT_PREFIX = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/">'
    '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    '<rdf:Description rdf:about="" xmlns:plus="http://ns.useplus.org/ldf/xmp/1.0/">'
    "<plus:DataMining>http://ns.useplus.org/ldf/vocab/DMI-PROHIBITED-AIMLTRAINING</plus:DataMining>"
    "</rdf:Description>"
)
_FINGERPRINT_ATTRIBUTE = 'xmlns:xmpMM="http://ns.adobe.com/xap/1.0/mm/" xmpMM:InstanceID='


def build_xmp(rights: Rights, fingerprint: str | None = None) -> bytes:
    """Return a packet with the AI-training opt-out, `fingerprint` and `rights`."""
    packet = _OPT_OUT_PREFIX
    if fingerprint:
        packet += f'<rdf:Description rdf:about="" {_FINGERPRINT_ATTRIBUTE}"{fingerprint}"/>'
    if rights:
        namespaces = " ".join(f'xmlns:{prefix}="{uri}"' for prefix, uri in XMP_NAMESPACES.items())
        properties = (_build_property(name, rights[name]) for name in sorted(rights))
        packet += f'<rdf:Description rdf:about="" {namespaces}>{"".join(properties)}'
        packet += "</rdf:Description>"
    return f"{packet}</rdf:RDF></x:xmpmeta>".encode()


def build_exif(rights: Rights) -> bytes:
    """Return a TIFF structure with Artist and Copyright, or no bytes if `rights` has neither."""
    exif = Image.Exif()
    for name, values in rights.items():
        field = RIGHTS_FIELDS[name]
        if field.exif_tag:
            selected = values if field.array_type == "Seq" else values[:1]
            exif[field.exif_tag] = "; ".join(value.text for value in selected).encode()
    return exif.tobytes().removeprefix(b"Exif\0\0") if exif else b""


@cache
def build_srgb_profile(is_grayscale: bool = False) -> bytes:
    """Return an sRGB ICC profile, or a one-channel profile with the same tone curve."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    profile[24:36] = struct.pack(">6H", 2000, 1, 1, 0, 0, 0)  # LittleCMS writes the current time
    if is_grayscale:
        profile[16:20] = b"GRAY"
        return bytes(profile).replace(b"rTRC", b"kTRC", 1)
    return bytes(profile)


def has_opt_out_marker(content: bytes) -> bool:
    """Return whether `content` is a file that some release of this package wrote."""
    windows = content[:MARKER_WINDOW_BYTES], content[-MARKER_WINDOW_BYTES:]
    return any(_OPT_OUT_PREFIX.encode() in window for window in windows)


def read_fingerprint(content: bytes) -> str | None:
    """Return the `fingerprint` that was passed to `build_xmp` for the file `content`."""
    match = re.search(re.escape(_FINGERPRINT_ATTRIBUTE.encode()) + rb'"([0-9a-f-]+)"', content)
    return match[1].decode() if match else None


def _build_property(name: str, values: list[RightsValue]) -> str:
    array_type = RIGHTS_FIELDS[name].array_type
    if array_type is None:
        return f"<{name}>{escape(values[0].text)}</{name}>"
    entries = ""
    for value in values:
        attribute = f' xml:lang="{escape(value.language)}"' if array_type == "Alt" else ""
        entries += f"<rdf:li{attribute}>{escape(value.text)}</rdf:li>"
    return f"<{name}><rdf:{array_type}>{entries}</rdf:{array_type}></{name}>"
