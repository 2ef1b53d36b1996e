"""The supported autoencoder classes, and the latent format that an autoencoder's config implies."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

DEFAULT_CLASS = "AutoencoderKL"
VIDEO_CLASSES = "AutoencoderKLWan", "AutoencoderKLQwenImage"
"""Their inputs and latents have a time axis. An image is a video of one frame."""

_VIDEO_DEFAULTS = {"z_dim": 16, "dim_mult": (1, 2, 4, 4)}
AUTOENCODER_DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    DEFAULT_CLASS: {"latent_channels": 4, "scaling_factor": 0.18215},
    "AutoencoderKLFlux2": {"latent_channels": 32, "patch_size": (2, 2)},
    **dict.fromkeys(VIDEO_CLASSES, _VIDEO_DEFAULTS),
    "AutoencoderDC": {"latent_channels": 32},
    "AutoencoderTiny": {"latent_channels": 4},
}
"""By diffusers class name, the defaults of the config values that `LatentFormat` reads."""

_SDXL_SCALING_FACTOR = 0.13025


class LatentFormat(NamedTuple):
    """What two autoencoders must have in common for one to replace the other."""

    channel_count: int
    stride: int
    """The side length of one latent position, in pixels."""
    scaling_factor: float
    is_shifted: bool
    """Whether the pipeline subtracts a mean from the latents."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Read the `config` of an autoencoder. FLUX.2's 2 x 2 patches count as channels."""
        class_name = get_autoencoder_class(config)
        values = {**AUTOENCODER_DEFAULTS[class_name], **config}
        scaling_factor = values.get("scaling_factor", 1.0)
        if class_name in VIDEO_CLASSES:
            stride = 2 ** (len(values["dim_mult"]) - 1) * (values.get("patch_size") or 1)
            return cls(values["z_dim"], stride, scaling_factor, True)
        block_widths = config.get("encoder_block_out_channels") or config["block_out_channels"]
        channel_count, stride = values["latent_channels"], 2 ** (len(block_widths) - 1)
        if class_name == "AutoencoderKLFlux2":
            patch_size = values["patch_size"]
            channel_count, stride = channel_count * math.prod(patch_size), stride * patch_size[0]
            return cls(channel_count, stride, scaling_factor, True)
        is_shifted = bool(values.get("shift_factor") or values.get("latents_mean"))
        return cls(channel_count, stride, scaling_factor, is_shifted)

    @property
    def supports_float16(self) -> bool:
        """False for SDXL's VAE, which overflows, and for later ones, which expect bfloat16."""
        is_later_family = self.is_shifted or self.channel_count >= 32
        return not is_later_family and self.scaling_factor != _SDXL_SCALING_FACTOR

    def describe(self) -> str:
        """Return the latent shape and the scaling factor, for an error message."""
        return (
            f"{'shifted ' if self.is_shifted else ''}latents of shape {self.channel_count} x "
            f"H/{self.stride} x W/{self.stride} with scaling factor {self.scaling_factor}"
        )


def get_autoencoder_class(config: Mapping[str, Any]) -> str:
    """Return the class name in `config`, or raise `ValueError` if it is not supported."""
    class_name: str = config.get("_class_name", DEFAULT_CLASS)
    if class_name not in AUTOENCODER_DEFAULTS:
        raise ValueError(
            f"it is a {class_name}, and the supported autoencoder classes are "
            f"{', '.join(AUTOENCODER_DEFAULTS)}"
        )
    return class_name
