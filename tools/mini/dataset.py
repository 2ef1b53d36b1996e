"""The miniature's training set: one procedural portrait each of many identities."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from metacloak.mini.portraits import PortraitTraits, draw_portrait


@dataclass(frozen=True)
class Dataset:
    pixels: Tensor
    identities: Tensor
    studio: Tensor


def generate_dataset(count: int, seed: int) -> Dataset:
    rng = np.random.default_rng([seed, 0])  # differs from every stream that `subject` uses
    identities = [PortraitTraits.sample(rng) for _ in range(count)]
    studio = rng.random(count) < 0.15
    images = [
        draw_portrait(traits, rng, studio=bool(is_studio))
        for traits, is_studio in zip(identities, studio, strict=True)
    ]
    return Dataset(
        torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2),
        torch.tensor([traits.values for traits in identities]),
        torch.from_numpy(studio),
    )
