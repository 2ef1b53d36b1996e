"""Encode known sRGB pixels in another color space by its specification, and read them back."""

import struct
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms
from PIL.ExifTags import IFD

from metacloak.imaging.color_space import build_profile
from metacloak.imaging.isobmff import read_heif_info
from metacloak.imaging.reader import InputImage

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# From linear sRGB to linear Adobe RGB, BT.2020 (ITU-R BT.2087) and ProPhoto RGB (D50)
TO_ADOBE = np.array([[0.71513, 0.28487, 0], [0, 1, 0], [0, 0.04116, 0.95884]])
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])
TO_PROPHOTO = np.array(
    [[0.5293, 0.3301, 0.1406], [0.0984, 0.8735, 0.0281], [0.0169, 0.1177, 0.8654]]
)
PROPHOTO_CHRM = struct.pack(">8I", 34570, 35850, 73470, 26530, 15960, 84040, 3660, 10)
SRGB_CHRM = struct.pack(">8I", 31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000)


@pytest.fixture
def expected(make_image):
    return np.asarray(make_image())


def linearize(pixels):
    signal = pixels / 255
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def encode_pq(nits):
    power = (nits / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def encode_hlg(nits):
    luminance = (nits @ [0.2627, 0.678, 0.0593])[..., None] / 1000
    scene = nits / 1000 * luminance ** (-0.2 / 1.2)
    highlights = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), highlights)


def convert_to_nits(pixels):
    return 203 * linearize(pixels) @ TO_BT2020.T


def quantize(signal, bit_depth):
    return (signal * (2**bit_depth - 1)).round().astype(np.uint8 if bit_depth == 8 else np.uint16)


def write_png(directory, samples, **chunks):
    content = cv2.imencode(".png", samples[..., ::-1] if samples.ndim == 3 else samples)[
        1
    ].tobytes()
    for name, payload in chunks.items():
        data = name.encode() + (b"icc\0\0" + zlib.compress(payload) if name == "iCCP" else payload)
        chunk = (len(data) - 4).to_bytes(4) + data + zlib.crc32(data).to_bytes(4)
        content = content[:33] + chunk + content[33:]
    (directory / "a.png").write_bytes(content)
    return directory / "a.png"


def replace_profile_tag(profile, old_tag, new_tag, payload):
    offset = profile.index(old_tag, 128)
    entry = struct.pack(">4sII", new_tag, len(profile), len(payload))
    body = profile[4:offset] + entry + profile[offset + 12 :] + payload
    return (len(body) + 4).to_bytes(4) + body


def measure_error(path, expected):
    return np.abs(np.asarray(InputImage(path, path.name).load_pixels(), int) - expected).max()


@pytest.mark.parametrize(
    ("code", "index", "profile", "is_adobe"),
    [
        (0xFFFF, "R03", None, True),
        (2, "", None, True),
        (0xFFFF, "R98", None, False),
        (1, "R03", None, False),
        (0xFFFF, "R03", SRGB_PROFILE, False),
    ],
    ids=["DCF", "code 2", "uncalibrated", "converted to sRGB", "profile"],
)
def test_exif_declares_adobe_rgb(tmp_path, code, index, profile, is_adobe):
    expected = np.full((16, 16, 3), (90, 180, 70))
    adobe = quantize((linearize(expected) @ TO_ADOBE.T) ** (256 / 563), 8)
    exif = Image.Exif()
    exif[IFD.Exif] = {0xA001: code, IFD.Interop: {1: index}}
    Image.fromarray(adobe).save(tmp_path / "a.jpg", exif=exif, icc_profile=profile, quality=100)
    assert measure_error(tmp_path / "a.jpg", expected if is_adobe else adobe) <= 2


@pytest.mark.parametrize(("gamma", "bit_depth", "tolerance"), [(1.8, 8, 1), (1, 16, 0)])
@pytest.mark.parametrize("gray", [False, True])
def test_png_gamma_is_applied(tmp_path, expected, gamma, bit_depth, tolerance, gray):
    expected = expected[..., 0] if gray else expected
    samples = quantize(linearize(expected) ** (1 / gamma), bit_depth)
    path = write_png(tmp_path, samples, gAMA=round(1e5 / gamma).to_bytes(4))
    assert measure_error(path, expected) <= tolerance


def test_png_chromaticities_are_applied(tmp_path, expected):
    samples = quantize((linearize(expected) @ TO_PROPHOTO.T) ** (1 / 1.8), 16)
    path = write_png(tmp_path, samples, gAMA=(55556).to_bytes(4), cHRM=PROPHOTO_CHRM)
    assert measure_error(path, expected) <= 1


@pytest.mark.parametrize(
    "chunks",
    [
        {"gAMA": (45455).to_bytes(4), "cHRM": SRGB_CHRM},
        {"gAMA": (55556).to_bytes(4), "sRGB": b"\0"},
        {"gAMA": (55556).to_bytes(4), "iCCP": SRGB_PROFILE},
        {"cICP": bytes([1, 13, 0, 1]), "iCCP": build_profile(12)},
    ],
    ids="+".join,
)
def test_png_that_declares_srgb_is_unchanged(tmp_path, expected, chunks):
    assert measure_error(write_png(tmp_path, expected, **chunks), expected) == 0


def test_jpeg_2000_profile_is_applied(tmp_path, expected):
    profile = build_profile(12)
    Image.fromarray(expected).save(path := tmp_path / "a.jp2")
    content = bytearray(path.read_bytes())
    header_offset, color_offset = content.index(b"jp2h") - 4, content.index(b"colr") - 4
    box = (11 + len(profile)).to_bytes(4) + b"colr\x02\0\0" + profile
    content[color_offset : color_offset + 15] = box
    struct.pack_into(">I", content, header_offset, color_offset + len(box) - header_offset)
    path.write_bytes(content)
    reference = InputImage(write_png(tmp_path, expected, iCCP=profile), "a.png").load_pixels()
    assert measure_error(path, np.asarray(reference)) == 0 < measure_error(path, expected)


@pytest.mark.parametrize(("transfer", "code"), [("PQ", 16), ("HLG", 18)])
@pytest.mark.parametrize(
    "declaration",
    ["PNG cICP", "narrow range", "ICC tag", "ICC description", "HEIC nclx", "HEIC ICC", "AVIF"],
)
def test_hdr_below_reference_white_is_preserved(tmp_path, expected, transfer, code, declaration):
    signal = {"PQ": encode_pq, "HLG": encode_hlg}[transfer](convert_to_nits(expected))
    samples, cicp = quantize(signal, 16), bytes([9, code, 0, 1])
    profile = replace_profile_tag(SRGB_PROFILE, b"chrm", b"cicp", b"cicp\0\0\0\0" + cicp)
    if declaration == "PNG cICP":
        path = write_png(tmp_path, samples, cICP=cicp, iCCP=SRGB_PROFILE)
    elif declaration == "narrow range":
        samples = (256 * (16 + 219 * signal)).round().astype(np.uint16)
        path = write_png(tmp_path, samples, cICP=cicp[:3] + b"\0")
    elif declaration == "ICC tag":
        path = write_png(tmp_path, samples, iCCP=profile)
    elif declaration == "ICC description":
        text = f"BT.2100 {transfer}".ljust(13).encode("utf-16-be")
        profile = build_profile(9).replace("sRGB built-in".encode("utf-16-be"), text)
        path = write_png(tmp_path, samples, iCCP=profile)
    elif declaration == "AVIF":
        options = [cv2.IMWRITE_AVIF_DEPTH, 10, cv2.IMWRITE_AVIF_QUALITY, 100]
        if not cv2.haveImageWriter(".avif"):
            pytest.skip("OpenCV has no AVIF codec")
        content = cv2.imencode(".avif", quantize(signal, 10)[..., ::-1], options)[1].tobytes()
        offset = content.index(b"nclx") + 4
        path = tmp_path / "a.avif"
        path.write_bytes(content[:offset] + struct.pack(">HH", 9, code) + content[offset + 4 :])
    else:
        options = {"color_primaries": 9, "transfer_characteristics": code}
        if declaration == "HEIC ICC":
            options = {"icc_profile": profile}
        heif = pillow_heif.from_bytes("RGB;16", samples.shape[1::-1], samples.tobytes())
        heif.save(
            path := tmp_path / "a.heic", quality=-1, chroma=444, matrix_coefficients=0, **options
        )
    assert measure_error(path, expected) <= 3  # 8-bit samples would exceed this
    notice = f"{path.name} is an HDR image ({transfer}) and was tone-mapped to sRGB."
    assert InputImage(path, path.name).notices == [notice]


def test_pq_is_detected_from_a_profile_curve(tmp_path, expected):
    nits = np.geomspace(1e-4, 1e4, 9999)
    curve = np.interp(np.linspace(0, 1, 1024), encode_pq(nits), nits / 1e4)
    table = struct.pack(">4s4xI1024H", b"curv", 1024, *quantize(curve, 16))
    profile = replace_profile_tag(build_profile(9), b"rTRC", b"rTRC", table)
    samples = quantize(encode_pq(convert_to_nits(expected)), 16)
    assert measure_error(write_png(tmp_path, samples, iCCP=profile), expected) <= 1


def test_hdr_highlights_follow_bt2390(tmp_path):
    nits = np.geomspace(1, 1000, 64)
    samples = quantize(encode_pq(np.tile(nits[:, None], (16, 1, 3))), 16)
    path = write_png(tmp_path, samples, cICP=bytes([9, 16, 0, 1]))
    signal, maximum = encode_pq(nits) / encode_pq(1000), encode_pq(203) / encode_pq(1000)
    knee = 1.5 * maximum - 0.5
    t = (signal - knee) / (1 - knee)
    spline = (
        (2 * t**3 - 3 * t**2 + 1) * knee
        + (t**3 - 2 * t**2 + t) * (1 - knee)
        + (-2 * t**3 + 3 * t**2) * maximum
    )
    mapped = np.where(signal < knee, signal, spline) * encode_pq(1000)
    expected = np.interp(mapped, encode_pq(203 * linearize(np.arange(256))), np.arange(256))
    assert measure_error(path, expected[:, None]) <= 0.6


def test_only_the_primary_heif_item_declares_the_color_space():
    def make_box(box_type, payload):
        return (len(payload) + 8).to_bytes(4) + box_type + payload

    hdr, sdr = (make_box(b"colr", b"nclx" + struct.pack(">3HB", 9, c, 0, 128)) for c in (16, 13))
    # Item 1 has the HDR property. Item 2, the primary, is a grid whose tile 3 has the SDR property.
    associations = make_box(b"ipma", struct.pack(">4xI HBB HBB", 2, 1, 1, 1, 3, 1, 0x82))
    meta = (
        make_box(b"pitm", struct.pack(">4xH", 2))
        + make_box(b"iref", bytes(4) + make_box(b"dimg", struct.pack(">3H", 2, 1, 3)))
        + make_box(b"iprp", make_box(b"ipco", hdr + sdr) + associations)
    )
    assert read_heif_info(make_box(b"meta", bytes(4) + meta)) == {"cicp": (9, 13, True)}
