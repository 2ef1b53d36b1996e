"""LPIPS, the distance between two images in the features of a pretrained network."""

from collections.abc import Callable
from importlib import metadata

import torch
from PIL import Image
from torch import Tensor

from metacloak.imaging.distortion import check_same_size
from metacloak.imaging.transforms import image_to_tensor
from metacloak.metrics.libraries import import_library, isolate_library
from metacloak.metrics.preprocessing import ensure_min_size, limit_size
from metacloak.metrics.weights import fetch_checkpoints

_URLS_BY_NAME = {
    "lpips_weights.pt": [
        "https://github.com/photosynthesis-team/photosynthesis.metrics/releases/download/v0.4.0/"
        "lpips_weights.pt"
    ],
    "vgg16-397923af.pth": ["https://download.pytorch.org/models/vgg16-397923af.pth"],
}
_MIN_SIDE, _MAX_SHORT_SIDE = 32, 512


def load_lpips() -> Callable[[Image.Image, Image.Image], float]:
    """Return LPIPS on VGG-16, as a function of two images of one size.

    Raises:
        MetricUnavailableError: If piq or the weights are missing.
    """
    piq = import_library("piq", "quality")
    fetch_checkpoints(_URLS_BY_NAME)
    with isolate_library(), torch.random.fork_rng(devices=[]):
        network = piq.LPIPS().eval()

    @torch.no_grad()
    def measure_lpips(original: Image.Image, protected: Image.Image) -> float:
        check_same_size(original, protected)
        return float(network(_make_batch(original), _make_batch(protected)))

    return measure_lpips


def get_lpips_source() -> str:
    """Return the weights and the library version of `load_lpips`, for a cache key."""
    return f"{' and '.join(_URLS_BY_NAME)} (piq {metadata.version('piq')})"


def _make_batch(image: Image.Image) -> Tensor:
    return image_to_tensor(ensure_min_size(limit_size(image, _MAX_SHORT_SIDE), _MIN_SIDE))[None]
