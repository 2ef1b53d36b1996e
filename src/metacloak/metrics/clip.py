"""The three metrics on CLIP ViT-B/32: IMS-CLIP, CLIP-IQAC, and SDS for objects."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor

from metacloak.config.subject_class import is_person
from metacloak.metrics.preprocessing import embed_images, preprocess_images
from metacloak.metrics.specs import CLIP, Scorer, Scores
from metacloak.metrics.weights import fetch_hub_files, load_pretrained_network

_LOGIT_SCALE = 100
_PROMPT_BATCH_SIZE = 64


def load_scorer(references: Sequence[Image.Image], class_name: str) -> Scorer:
    """Return the scorer of `ims-clip` and `clip-iqac`, and of `sds` for an object's class.

    Args:
        references: Images of the subject, for `ims-clip`.
        class_name: The noun in the prompts.
    """
    network = load_pretrained_network(transformers.CLIPModel, CLIP.weights)
    tokenizer, encode_batch = load_clip_tokenizer(), partial(encode_images, network)
    noun = "face" if class_name.strip().lower() == "person" else class_name
    prompts = {"clip-iqac": [f"a good photo of {noun}", f"a bad photo of {noun}"]}
    if not is_person(class_name):
        prompts["sds"] = [f"a picture of {class_name}", f"a picture of non-{class_name}"]
    prompt_embeddings = {
        name: embed_prompts(network, tokenizer, pair) for name, pair in prompts.items()
    }
    reference_embedding = F.normalize(embed_images(references, encode_batch).mean(0), dim=0)

    def score_images(images: Sequence[Image.Image]) -> Scores:
        embeddings = embed_images(images, encode_batch)
        scores = {"ims-clip": (embeddings @ reference_embedding).tolist()}
        for name, pair in prompt_embeddings.items():
            scores[name] = _compute_softmax_margin(embeddings, pair).tolist()
        return scores

    return score_images


def load_clip_tokenizer(repository: str = CLIP.weights) -> Any:
    """Return the tokenizer in `repository`. All of OpenAI's CLIP models have the same one."""
    directory = fetch_hub_files(repository, ["vocab.json", "merges.txt"])
    return transformers.CLIPTokenizer.from_pretrained(directory)


def encode_images(network: Any, images: Sequence[Image.Image]) -> Tensor:
    """Return the CLIP `network`'s embedding of the central square of each of `images`."""
    pixels = preprocess_images(transformers.CLIPImageProcessorPil(), images)
    pooled = network.vision_model(pixel_values=pixels).pooler_output
    embeddings: Tensor = network.visual_projection(pooled)
    return embeddings


def embed_prompts(network: Any, tokenizer: Any, prompts: list[str]) -> Tensor:
    """Return a unit-length row for each of `prompts`, from the CLIP `network` and `tokenizer`."""
    tokens = tokenizer(prompts, padding=True, truncation=True, max_length=77, return_tensors="pt")
    batches = tokens.input_ids.split(_PROMPT_BATCH_SIZE)
    pooled = torch.cat([network.text_model(input_ids=ids).pooler_output for ids in batches])
    return F.normalize(network.text_projection(pooled), dim=-1)


def _compute_softmax_margin(embeddings: Tensor, prompt_pair: Tensor) -> Tensor:
    """Return the probability of the first prompt minus that of the second."""
    first, second = (_LOGIT_SCALE * embeddings @ prompt_pair.T).softmax(-1).unbind(-1)
    return first - second
