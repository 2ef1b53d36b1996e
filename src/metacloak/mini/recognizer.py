"""The recognizer that the identity objective uses on the miniature's portraits.

It shares no architecture, seed or training image with the classifier that scores them.
"""

from dataclasses import fields
from functools import cache

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from metacloak import mini
from metacloak.mini.portraits import PortraitTraits

INPUT_SIZE, PATCH_SIZE = 64, 4


class PortraitRecognizer(nn.Module):
    """Maps NCHW portraits in [0, 1] to embeddings, which estimate their standardized traits."""

    def __init__(self) -> None:
        super().__init__()
        layers = [nn.Conv2d(3, 32, PATCH_SIZE, PATCH_SIZE), nn.BatchNorm2d(32), nn.GELU()]
        for inputs, outputs, stride in (32, 32, 1), (32, 64, 2), (64, 64, 1), (64, 80, 2):
            layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.GELU()]
        head = nn.Linear(80 * 16, 96), nn.GELU(), nn.Linear(96, len(fields(PortraitTraits)))
        self.layers = nn.Sequential(*layers, nn.Flatten(), *head)

    def forward(self, images: Tensor) -> Tensor:
        embeddings: Tensor = self.layers(2 * images - 1)
        return embeddings


@cache
def load_portrait_recognizer(device: torch.device) -> PortraitRecognizer:
    """Return the bundled recognizer, frozen, on `device`."""
    with torch.random.fork_rng(devices=[]):  # initialization draws from the global generator
        recognizer = PortraitRecognizer()
    recognizer.load_state_dict(load_file(mini.RECOGNIZER))
    return recognizer.eval().requires_grad_(False).to(device)
