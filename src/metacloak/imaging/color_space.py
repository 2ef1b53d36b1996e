"""Determine an image's color space from its ICC profile, H.273 codes, PNG chunks or EXIF."""

import io
import math
import re
import struct
from contextlib import suppress
from typing import Literal, NamedTuple

from PIL import Image, ImageCms
from PIL.ExifTags import IFD, Base, Interop

Chromaticities = tuple[float, ...]
"""CIE x and y of white, red, green and blue."""
Transfer = Literal["sRGB", "PQ", "HLG"] | float
"""A named transfer function, or the exponent of a power law."""

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
_D65 = 0.3127, 0.329
BT709 = *_D65, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06

# The keys below are ITU-T H.273 codes. Primaries: 1 is BT.709, 9 is BT.2020, 12 is Display P3.
_CHROMATICITIES = {
    1: BT709,
    9: (*_D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
    12: (*_D65, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
}
_COLORANTS = {  # red, green and blue in D50 XYZ
    1: [(0.43607, 0.22249, 0.01392), (0.38515, 0.71687, 0.09708), (0.14307, 0.06061, 0.7141)],
    9: [(0.67346, 0.27903, -0.00194), (0.16566, 0.67534, 0.03), (0.1251, 0.04563, 0.79718)],
    12: [(0.51512, 0.2412, -0.00105), (0.29198, 0.69225, 0.04189), (0.1571, 0.06657, 0.78407)],
}
_UNSPECIFIED, _PQ, _HLG = 2, 16, 18
_TRANSFERS: dict[int, Transfer] = {5: 2.8, 8: 1.0, _PQ: "PQ", _HLG: "HLG"}
_PQ_MIDPOINT = 0.0092  # the fraction of 10,000 cd/m² at signal 0.5


class ColorSpace(NamedTuple):
    """An RGB color space that is defined by parameters instead of an ICC profile."""

    chromaticities: Chromaticities
    transfer: Transfer
    full_range: bool = True

    @property
    def is_hdr(self) -> bool:
        return self.transfer in ("PQ", "HLG")


_ADOBE_RGB = ColorSpace((*_D65, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06), 563 / 256)


def identify_color_space(image: Image.Image) -> ColorSpace | bytes | None:
    """Return parameters, an ICC profile, or None for sRGB."""
    profile = image.info.get("icc_profile")
    profile = profile if profile and isinstance(profile, bytes) else None
    if image.mode == "CMYK":
        return profile
    primaries, transfer, full_range = _get_cicp(image)
    profile_primaries, profile_transfer = _read_profile_cicp(profile or b"")
    if transfer in (_PQ, _HLG):
        return _make_color_space(primaries, transfer, full_range)
    # In PNG, cICP takes precedence over the profile. In HEIC and AVIF, the profile does.
    overrides_profile = image.format == "PNG" and primaries in _CHROMATICITIES
    if profile and not overrides_profile:
        if profile_transfer in (_PQ, _HLG):
            return _make_color_space(profile_primaries, profile_transfer, True)
        return profile
    if transfer in _TRANSFERS or not full_range or primaries == 11:
        return _make_color_space(primaries, transfer, full_range)
    if profile and profile_primaries == primaries and profile_transfer not in (_PQ, _HLG):
        return profile
    if primaries in _COLORANTS:
        return None if primaries == 1 else build_profile(primaries)
    return _read_png_color_space(image) or _read_exif_color_space(image)


def build_profile(primaries: int) -> bytes:
    """Return an ICC profile with the sRGB transfer function and the H.273 `primaries`."""
    profile = bytearray(SRGB_PROFILE.tobytes())
    offsets = _read_tag_offsets(bytes(profile))
    for tag, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), _COLORANTS[primaries], strict=True):
        struct.pack_into(">3i", profile, offsets[tag] + 8, *(round(v * 2**16) for v in xyz))
    return bytes(profile)


def _get_cicp(image: Image.Image) -> tuple[int, int, bool]:
    if nclx := image.info.get("nclx_profile"):
        return nclx["color_primaries"], nclx["transfer_characteristics"], True
    primaries, transfer, full_range = image.info.get("cicp", (_UNSPECIFIED, _UNSPECIFIED, True))
    return primaries, transfer, full_range


def _make_color_space(primaries: int, transfer: int, full_range: bool) -> ColorSpace:
    default = _CHROMATICITIES[9 if transfer in (_PQ, _HLG) else 1]
    chromaticities = _CHROMATICITIES.get(primaries, default)
    return ColorSpace(chromaticities, _TRANSFERS.get(transfer, "sRGB"), full_range)


def _read_tag_offsets(profile: bytes) -> dict[bytes, int]:
    table = profile[132 : 132 + 12 * int.from_bytes(profile[128:132])]
    return {tag: offset for tag, offset, _ in struct.iter_unpack(">4sII", table)}


def _read_profile_cicp(profile: bytes) -> tuple[int, int]:
    """Return the H.273 primaries and transfer of `profile`, inferred if it has no `cicp` tag."""
    primaries = transfer = _UNSPECIFIED
    with suppress(struct.error, OSError, ValueError, ImageCms.PyCMSError):
        offsets = _read_tag_offsets(profile)
        if b"cicp" in offsets:
            return struct.unpack_from("BB", profile, offsets[b"cicp"] + 8)
        if b"rXYZ" in offsets:
            red = [v / 2**16 for v in struct.unpack_from(">3i", profile, offsets[b"rXYZ"] + 8)]
            matches = (code for code, xyz in _COLORANTS.items() if math.dist(red, xyz[0]) < 0.01)
            primaries = next(matches, _UNSPECIFIED)
        if b"rTRC" in offsets and _is_pq_curve(profile, offsets[b"rTRC"]):
            return primaries, _PQ
        description = ImageCms.getProfileDescription(io.BytesIO(profile))
        if re.search(r"(2100|2020|P3).*(PQ|2084|HLG)", description):
            transfer = _HLG if "HLG" in description else _PQ
    return primaries, transfer


def _is_pq_curve(profile: bytes, offset: int) -> bool:
    curve_type, entry_count = struct.unpack_from(">4s4xI", profile, offset)
    if curve_type != b"curv" or entry_count < 64:
        return False
    (midpoint,) = struct.unpack_from(">H", profile, offset + 12 + 2 * (entry_count // 2))
    return math.isclose(midpoint / 65535, _PQ_MIDPOINT, rel_tol=0.15)


def _read_png_color_space(image: Image.Image) -> ColorSpace | None:
    if "srgb" in image.info:
        return None
    gamma, chromaticities = image.info.get("gamma"), image.info.get("chromaticity", BT709)
    if not _is_valid_gamut(chromaticities) or math.dist(chromaticities, BT709) < 0.01:
        chromaticities = BT709
    if not isinstance(gamma, float) or not 0.1 <= gamma <= 10:
        return None if chromaticities == BT709 else ColorSpace(chromaticities, "sRGB")
    # Encoders write gAMA 1/2.2 to mean sRGB. The 5% tolerance is libpng's.
    if chromaticities == BT709 and math.isclose(gamma, 1 / 2.2, rel_tol=0.05):
        return None
    return ColorSpace(chromaticities, 1 / gamma)


def _is_valid_gamut(chromaticities: Chromaticities) -> bool:
    """Return whether the white point lies strictly inside the triangle of the primaries."""
    if len(chromaticities) != 8 or max(chromaticities) > 1:
        return False
    white, *corners = map(complex, chromaticities[::2], chromaticities[1::2], strict=True)
    vectors = [corner - white for corner in corners]
    areas = [(vectors[index - 1].conjugate() * vectors[index]).imag for index in range(3)]
    return min(areas) > 0 or max(areas) < 0


def _read_exif_color_space(image: Image.Image) -> ColorSpace | None:
    """Cameras declare Adobe RGB by the DCF index R03, or by the nonstandard ColorSpace 2."""
    with suppress(Exception):  # unparsable EXIF declares nothing
        exif = image.getexif()
        code = exif.get_ifd(IFD.Exif).get(Base.ColorSpace)
        if code == 1:  # an editor that converts to sRGB may leave the DCF index behind
            return None
        if code == 2 or exif.get_ifd(IFD.Interop).get(Interop.InteropIndex) == "R03":
            return _ADOBE_RGB
    return None
