"""Whether LIQE (Zhang et al., 2023), a fine-tuned CLIP ViT-B/32, classifies a scene as human."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import torch
from PIL import Image
from torch import Tensor

from metacloak.metrics.clip import embed_prompts, encode_images, load_clip_tokenizer
from metacloak.metrics.openai_clip import build_clip
from metacloak.metrics.preprocessing import embed_images, ensure_min_size, limit_size
from metacloak.metrics.specs import LIQE, Scorer
from metacloak.metrics.weights import fetch_checkpoints

# The Google Drive file that github.com/zwx8981/LIQE links to.
_URL = (
    "https://drive.usercontent.google.com/download"
    "?id=1GoKwUKNR-rvX11QbKRN8MuBZw2hXKHGh&export=download&confirm=t"
)
SCENES = (
    *("animal", "cityscape", "human", "indoor", "landscape"),
    *("night", "plant", "still_life", "others"),
)
DISTORTIONS = (
    *("jpeg2000 compression", "jpeg compression", "noise", "blur", "color", "contrast"),
    *("overexposure", "underexposure", "spatial", "quantization", "other"),
)
QUALITIES = "bad", "poor", "fair", "good", "perfect"
_MAX_SHORT_SIDE, _PATCH_SIZE, _PATCH_COUNT = 768, 224, 15


def load_scorer(references: Sequence[Image.Image], class_name: str) -> Scorer:
    """Return the scorer of `liqe`, which uses neither `references` nor `class_name`.

    Each score is 1 or 0, so that their mean is the fraction that the paper reports.
    """
    classify_scene = load_scene_classifier()

    def score_image(image: Image.Image) -> float:
        return float(SCENES[int(classify_scene(image).argmax())] == "human")

    return lambda images: {"liqe": [score_image(image) for image in images]}


def load_scene_classifier() -> Callable[[Image.Image], Tensor]:
    """Return a function that gives an image's probability of each of `SCENES`."""
    tokenizer = load_clip_tokenizer()
    path = fetch_checkpoints({LIQE.weights: [_URL]}) / LIQE.weights
    state_dict = torch.load(path, map_location="cpu", weights_only=True)
    network = build_clip(state_dict, tokenizer.eos_token_id)
    prompts = [
        f"a photo of a {scene} with {distortion} artifacts, which is of {quality} quality"
        for scene, distortion, quality in product(SCENES, DISTORTIONS, QUALITIES)
    ]
    scaled_embeddings = network.logit_scale.exp() * embed_prompts(network, tokenizer, prompts)

    def classify_scene(image: Image.Image) -> Tensor:
        patch_embeddings = embed_images(_crop_patches(image), partial(encode_images, network))
        probabilities = torch.softmax(scaled_embeddings @ patch_embeddings.mean(0), 0)
        return probabilities.view(len(SCENES), -1).sum(1)

    return classify_scene


def _crop_patches(image: Image.Image) -> list[Image.Image]:
    """Return `_PATCH_COUNT` windows of a regular grid, evenly spaced in row-major order."""
    image = ensure_min_size(limit_size(image, _MAX_SHORT_SIDE), _PATCH_SIZE)
    stride = 48 if max(image.size) >= 1024 else 32
    lefts, tops = (range(0, side - _PATCH_SIZE + 1, stride) for side in image.size)
    boxes = [(x, y, x + _PATCH_SIZE, y + _PATCH_SIZE) for y, x in product(tops, lefts)]
    step = max(1, len(boxes) // _PATCH_COUNT)
    return [image.crop(box) for box in boxes[::step][:_PATCH_COUNT]]
