"""The network that scores the miniature's samples. It was trained on no sample and no cloak."""

from dataclasses import fields
from itertools import pairwise

from torch import Tensor, nn

from metacloak.mini.portraits import PortraitTraits

SIZE = 64
"""The side of an input image, in pixels."""


class PortraitClassifier(nn.Module):
    """Predicts a portrait's traits, and whether it is a well-formed face."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for in_channels, out_channels in pairwise((3, 24, 48, 48, 64, 64, 96)):
            stride = 1 if in_channels == out_channels else 2
            convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1)
            layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU()]
        self.features = nn.Sequential(*layers, nn.Flatten(), nn.Linear(96 * 16, 128), nn.ReLU())
        self.traits = nn.Linear(128, len(fields(PortraitTraits)))
        self.face = nn.Linear(128, 1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the standardized traits and the face logit of the NCHW `images` in [0, 1]."""
        features = self.features(2 * images - 1)
        return self.traits(features).float(), self.face(features)[:, 0].float()
