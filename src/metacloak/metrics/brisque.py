"""BRISQUE (Mittal et al., 2012), computed by piq."""

from collections.abc import Sequence

from PIL import Image

from metacloak.imaging.transforms import image_to_tensor
from metacloak.metrics.libraries import import_library, isolate_library
from metacloak.metrics.preprocessing import resize_to_short_side
from metacloak.metrics.specs import BRISQUE, Scorer
from metacloak.metrics.weights import fetch_checkpoints

IMAGE_SIZE = 256
"""The size to which the paper's authors resize an image first."""
_URL = "https://github.com/photosynthesis-team/piq/releases/download/v0.4.0/brisque_svm_weights.pt"
_WORST_SCORE = 100.0


def load_scorer(references: Sequence[Image.Image], class_name: str) -> Scorer:
    """Return the scorer of `brisque`, which uses neither `references` nor `class_name`."""
    piq = import_library("piq", "quality")
    fetch_checkpoints({BRISQUE.weights: [_URL]})

    def score_image(image: Image.Image) -> float:
        batch = image_to_tensor(resize_to_short_side(image, IMAGE_SIZE))[None]
        try:
            with isolate_library():  # piq reads its weights on each call
                return float(piq.brisque(batch))
        except AssertionError:  # piq raises this for a blank image, which has no statistics to fit
            return _WORST_SCORE

    return lambda images: {"brisque": [score_image(image) for image in images]}
