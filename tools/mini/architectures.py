"""The architectures of the two bundled miniatures."""

from typing import NamedTuple


class Architecture(NamedTuple):
    vae_channels: tuple[int, ...]
    latent_channels: int
    unet_channels: tuple[int, int]
    head_counts: tuple[int, int]
    text_width: int


ARCHITECTURES = {
    "first": Architecture((16, 32, 64, 64), 16, (96, 128), (3, 4), 64),
    "second": Architecture((16, 24, 48, 96), 12, (80, 160), (2, 5), 96),
}
