"""DINOv2 similarity: the mean cosine of an image's class token to each reference's."""

from collections.abc import Sequence

import transformers
from PIL import Image
from torch import Tensor
from transformers.utils.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from metacloak.metrics.preprocessing import embed_images, preprocess_images
from metacloak.metrics.specs import DINO, Scorer
from metacloak.metrics.weights import load_pretrained_network


def load_scorer(references: Sequence[Image.Image], class_name: str) -> Scorer:
    """Return the scorer of `dino` against `references`, for any `class_name`."""
    network = load_pretrained_network(transformers.Dinov2Model, DINO.weights)
    # The values of the repository's preprocessor config, which offline caches do not have.
    processor = transformers.BitImageProcessorPil(
        size={"shortest_edge": 256},
        crop_size={"height": 224, "width": 224},
        image_mean=IMAGENET_DEFAULT_MEAN,
        image_std=IMAGENET_DEFAULT_STD,
    )

    def encode_batch(images: Sequence[Image.Image]) -> Tensor:
        tokens: Tensor = network(pixel_values=preprocess_images(processor, images)).pooler_output
        return tokens

    reference_mean = embed_images(references, encode_batch).mean(0)
    return lambda images: {"dino": (embed_images(images, encode_batch) @ reference_mean).tolist()}
