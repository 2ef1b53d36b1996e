"""The metrics of the miniature's procedural portraits. They do not apply to real faces."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import Tensor

from metacloak import mini
from metacloak.imaging.transforms import image_to_tensor
from metacloak.metrics.specs import Scorer, Scores
from metacloak.mini.classifier import SIZE, PortraitClassifier

_BATCH_SIZE = 64


def load_scorer(references: Sequence[Image.Image], class_name: str) -> Scorer:
    """Return the scorer of the `mini-*` metrics against `references`, for any `class_name`."""
    classifier = PortraitClassifier().eval()
    classifier.load_state_dict(load_file(mini.JUDGE))

    def classify_images(images: Sequence[Image.Image]) -> tuple[Tensor, Tensor]:
        squares = (ImageOps.fit(image.convert("RGB"), (SIZE, SIZE)) for image in images)
        batches = torch.stack([image_to_tensor(square) for square in squares]).split(_BATCH_SIZE)
        traits, face_logits = zip(*map(classifier, batches), strict=True)
        return torch.cat(traits), torch.cat(face_logits)

    reference_traits, _ = classify_images(references)
    mean_traits = reference_traits.mean(0, keepdim=True)

    def score_images(images: Sequence[Image.Image]) -> Scores:
        traits, face_logits = classify_images(images)
        similarity = F.cosine_similarity(traits, mean_traits)
        face_probability = face_logits.sigmoid()
        return {
            "mini-identity": similarity.tolist(),
            "mini-face": face_probability.tolist(),
            "mini-useful": (similarity * face_probability).tolist(),
        }

    return score_images
