"""Convert a parametric color space to 8-bit sRGB through linear light, tone-mapping HDR."""

import io
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from metacloak.imaging.color_space import BT709, Chromaticities, ColorSpace
from metacloak.imaging.png import split_png

Array = NDArray[Any]

_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
_HLG_PEAK_NITS, _HLG_SYSTEM_GAMMA = 1000, 1.2  # ITU-R BT.2100's reference display
_PQ_PEAK_NITS = 10_000
_M1, _M2, _C1, _C2, _C3 = 2610 / 16384, 2523 / 32, 107 / 128, 2413 / 128, 2392 / 128
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
_PEAK_PERCENTILE, _PEAK_SAMPLES_PER_SIDE = 99.99, 1024
_STRIP_ROWS = 64  # bounds the memory of the float32 intermediates


def read_samples(image: Image.Image, content: bytes) -> tuple[Array, int] | None:
    """Return the RGB samples and bit depth of `content`, if `image` holds fewer bits than it."""
    bit_depth = content[24] if content and image.format == "PNG" else image.info.get("bit_depth", 8)
    if not content or bit_depth <= 8:
        return None
    if image.format == "HEIF":
        import pillow_heif

        samples = np.array(pillow_heif.open_heif(io.BytesIO(content), convert_hdr_to_8bit=False))
        samples = np.atleast_3d(samples >> (16 - bit_depth))
        samples = samples[..., :3] if samples.shape[2] >= 3 else samples[..., [0, 0, 0]]
    else:
        stream = split_png(content)[0] if image.format == "PNG" else content
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
        decoded = cv2.imdecode(np.frombuffer(stream, np.uint8), flags)
        if decoded is None:  # OpenCV is built without AVIF on some platforms
            return None
        samples = decoded[..., ::-1]
    if samples.dtype != np.uint16 or samples.shape != (image.height, image.width, 3):
        return None
    return samples, bit_depth


def convert_samples(samples: Array, bit_depth: int, space: ColorSpace) -> Image.Image:
    """Convert integer RGB `samples` of shape (height, width, 3) from `space` to sRGB."""
    signal = np.arange(2**bit_depth) / (2**bit_depth - 1)
    if not space.full_range:
        signal = ((np.arange(2**bit_depth) / 2 ** (bit_depth - 8) - 16) / 219).clip(0, 1)
    decoding_table = _decode_signal(signal, space).astype(np.float32)
    encoding_table = (255 * _encode_srgb(np.linspace(0, 1, 2**16))).round().astype(np.uint8)
    to_xyz = _compute_rgb_to_xyz(space.chromaticities)
    matrix = np.linalg.solve(_compute_rgb_to_xyz(BT709), to_xyz) * (2**16 - 1)

    def linearize(codes: Array) -> Array:
        light = decoding_table.take(codes, mode="clip")
        if space.transfer == "HLG":
            luminance = light @ to_xyz[1].astype(np.float32)
            light *= luminance[..., None] ** (_HLG_SYSTEM_GAMMA - 1)
            light *= _HLG_PEAK_NITS / _REFERENCE_WHITE_NITS
        return light

    peak = 1.0
    if space.is_hdr:
        step = 1 + max(samples.shape) // _PEAK_SAMPLES_PER_SIDE
        brightness = _get_max_channel(linearize(samples[::step, ::step]))
        peak = float(np.percentile(brightness, _PEAK_PERCENTILE))
    output = np.empty(samples.shape, np.uint8)
    for row in range(0, len(samples), _STRIP_ROWS):
        light = linearize(samples[row : row + _STRIP_ROWS])
        if peak > 1.001:  # below this, compression changes no 8-bit value
            light = _compress_highlights(light, peak)
        codes = cv2.transform(light, matrix).clip(0, 2**16 - 1).round().astype(np.uint16)
        output[row : row + _STRIP_ROWS] = encoding_table.take(codes)
    return Image.fromarray(output)


def _get_max_channel(light: Array) -> Array:
    return np.asarray(np.maximum(np.maximum(light[..., 0], light[..., 1]), light[..., 2]))


def _compress_highlights(light: Array, peak: float) -> Array:
    """Map `peak` to 1 with the EETF of ITU-R BT.2390, scaling all channels alike to keep hue."""
    brightness = _get_max_channel(light).clip(1e-6)
    source_peak, target_peak = (float(_encode_pq(np.array(value))) for value in (peak, 1.0))
    knee = 1.5 * target_peak - 0.5 * source_peak
    signal = _encode_pq(brightness)
    position = ((signal - knee) / (source_peak - knee)).clip(0, 1)
    # With this knee, BT.2390's Hermite spline reduces to a cubic ease-out.
    compressed = _decode_pq(target_peak - (target_peak - knee) * (1 - position) ** 3)
    tone_mapped: Array = light * np.where(signal > knee, compressed / brightness, 1)[..., None]
    return tone_mapped


def _decode_signal(signal: Array, space: ColorSpace) -> Array:
    """Return linear light with reference white at 1 or, for HLG, scene light with its peak at 1."""
    match space.transfer:
        case "PQ":
            return _decode_pq(signal)
        case "HLG":
            highlights = np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892
            return np.asarray(np.where(signal <= 0.5, signal**2 / 3, highlights / 12))
        case "sRGB":
            return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
        case exponent:
            return signal**exponent


def _encode_srgb(light: Array) -> Array:
    return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def _decode_pq(signal: Array) -> Array:
    power = signal ** (1 / _M2)
    fraction = ((power - _C1).clip(0) / (_C2 - _C3 * power)) ** (1 / _M1)
    return np.asarray(fraction * (_PQ_PEAK_NITS / _REFERENCE_WHITE_NITS))


def _encode_pq(light: Array) -> Array:
    power = (light * (_REFERENCE_WHITE_NITS / _PQ_PEAK_NITS)) ** _M1
    return np.asarray(((_C1 + _C2 * power) / (1 + _C3 * power)) ** _M2)


def _compute_rgb_to_xyz(chromaticities: Chromaticities) -> Array:
    """Return the matrix from linear RGB to XYZ, adapted to D65 by the Bradford transform."""
    x, y = np.reshape((*BT709[:2], *chromaticities), (5, 2)).T
    xyz = np.stack([x, y, 1 - x - y])
    d65, white, primaries = xyz[:, 0] / y[0], xyz[:, 1] / y[1], xyz[:, 2:]
    gains = np.diag((_BRADFORD @ d65) / (_BRADFORD @ white))
    adaptation = np.linalg.solve(_BRADFORD, gains @ _BRADFORD)
    return np.asarray(adaptation @ (primaries * np.linalg.solve(primaries, white)))
