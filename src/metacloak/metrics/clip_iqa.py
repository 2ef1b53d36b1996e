"""CLIP-IQA (Wang et al., 2023) on piq's CLIP RN50, without its position embedding."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file

from metacloak.metrics.clip import load_clip_tokenizer
from metacloak.metrics.libraries import import_library
from metacloak.metrics.preprocessing import preprocess_images, resize_to_short_side
from metacloak.metrics.specs import CLIP_IQA, Scorer
from metacloak.metrics.weights import fetch_hub_files

IMAGE_SIZE = 224
"""The size to which the paper's authors resize an image first."""
_WEIGHT_FILENAME = "open_clip_model.safetensors"
"""`piq.CLIPIQA` would download the same weights as TorchScript, which is code."""
_PROMPTS = ["Good photo.", "Bad photo."]


def load_scorer(references: Sequence[Image.Image], class_name: str) -> Scorer:
    """Return the scorer of `clip-iqa`, which uses neither `references` nor `class_name`."""
    piq_clip = import_library("piq.feature_extractors.clip", "quality")
    tokenizer = load_clip_tokenizer(CLIP_IQA.weights)
    directory = fetch_hub_files(CLIP_IQA.weights, [_WEIGHT_FILENAME])
    state_dict = load_file(directory / _WEIGHT_FILENAME)
    network = piq_clip.build_model(state_dict).float().requires_grad_(False)
    tokens = tokenizer(
        _PROMPTS, padding="max_length", max_length=network.context_length, return_tensors="pt"
    )
    prompt_embeddings = F.normalize(network.encode_text(tokens.input_ids), dim=-1)
    processor = transformers.CLIPImageProcessorPil(do_resize=False, do_center_crop=False)

    def score_image(image: Image.Image) -> float:
        pixels = preprocess_images(processor, [resize_to_short_side(image, IMAGE_SIZE)])
        embedding = F.normalize(network.encode_image(pixels, pos_embedding=False), dim=-1)
        logits = network.logit_scale.exp() * embedding @ prompt_embeddings.T
        return float(torch.softmax(logits, -1)[0, 0])

    return lambda images: {"clip-iqa": [score_image(image) for image in images]}
