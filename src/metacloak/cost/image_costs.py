"""The time that the host spends on each image outside the optimization. Imports no torch.

The constants are CPU seconds on one core of a reference machine (AMD EPYC, Zen 3), which
`benchmarks/commands.py` measures. `measure_host_slowdown` scales them to this machine.
"""

import random
import zlib
from functools import cache
from time import perf_counter

LIBRARY_IMPORT_SECONDS = 6.0
"""For the model classes of diffusers and transformers."""
LOAD_SECONDS_PER_BYTE = 1.5e-9
_READ_SECONDS_PER_PIXEL = 2e-8
_YUNET_SECONDS, _YUNET_SECONDS_PER_FACE = 0.1, 0.03
_HAAR_SECONDS_PER_PIXEL, _MAX_HAAR_SECONDS = 4e-5, 1.3
_DETECTION_SECONDS_PER_PIXEL = 3e-8
_SETUP_SECONDS_PER_PIXEL, _SETUP_SECONDS_PER_REGION_PIXEL = 2.5e-8, 2e-7
_WRITE_SECONDS_PER_PIXEL = {"png": 3.8e-7, "jpeg": 3.3e-7, "webp": 6e-7}

_PROBE_BYTES, _PROBE_SAMPLE_COUNT = 2**18, 5
_REFERENCE_PROBE_SECONDS = 0.006


@cache
def measure_host_slowdown() -> float:
    """Return how many times longer one core takes here than on the reference machine.

    The fastest sample counts, because one that the scheduler interrupts says little about a run.
    """
    generator = random.Random(0)
    residuals = bytes(value & 15 for value in generator.randbytes(_PROBE_BYTES))
    samples = []
    for _ in range(_PROBE_SAMPLE_COUNT):
        start_time = perf_counter()
        zlib.compress(residuals, 3)
        samples.append(perf_counter() - start_time)
    return min(samples) / _REFERENCE_PROBE_SECONDS


def estimate_read_seconds(pixel_count: int) -> float:
    """Return the time to validate and identify an input of `pixel_count` pixels."""
    return pixel_count * _READ_SECONDS_PER_PIXEL * measure_host_slowdown()


def estimate_detection_seconds(pixel_count: int, face_count: int, uses_haar: bool) -> float:
    """Return the time to find `face_count` faces in `pixel_count` pixels, by Haar or by YuNet."""
    seconds = pixel_count * _DETECTION_SECONDS_PER_PIXEL
    if uses_haar:
        seconds += min(pixel_count * _HAAR_SECONDS_PER_PIXEL, _MAX_HAAR_SECONDS)
    else:
        seconds += _YUNET_SECONDS + face_count * _YUNET_SECONDS_PER_FACE
    return seconds * measure_host_slowdown()


def estimate_setup_seconds(pixel_count: int, region_pixel_count: int) -> float:
    """Return the time to build an image's perturbation.

    Args:
        pixel_count: Of the image.
        region_pixel_count: Of its frame and its head crops, at the training size.
    """
    seconds = pixel_count * _SETUP_SECONDS_PER_PIXEL
    seconds += region_pixel_count * _SETUP_SECONDS_PER_REGION_PIXEL
    return seconds * measure_host_slowdown()


def estimate_write_seconds(pixel_count: int, format_name: str) -> float:
    """Return the time to apply, encode, verify and measure a cloak of `pixel_count` pixels.

    `format_name` is png, jpeg or webp.
    """
    return pixel_count * _WRITE_SECONDS_PER_PIXEL[format_name] * measure_host_slowdown()
