"""Run the encoder of a causal video autoencoder (Wan, Qwen-Image) on single images."""

from typing import Any

from torch import Tensor, nn


class SingleFrameConv(nn.Module):
    """A causal 3D convolution, restricted to inputs of one frame.

    The earlier frames are zero padding, so only the kernel's last time slice contributes. That
    needs a third of the multiplications of a 3 x 3 x 3 kernel.
    """

    def __init__(self, causal_convolution: Any) -> None:
        super().__init__()
        weight = causal_convolution.weight[:, :, -1].contiguous()
        out_channels, in_channels, *kernel_size = weight.shape
        self.convolution = nn.Conv2d(
            in_channels, out_channels, kernel_size[0], padding=kernel_size[0] // 2, device="meta"
        )
        self.convolution.weight = nn.Parameter(weight, requires_grad=False)
        self.convolution.bias = causal_convolution.bias

    def forward(self, video: Tensor) -> Tensor:
        output: Tensor = self.convolution(video.squeeze(2))
        return output[:, :, None]


def replace_causal_convolutions(encoder: nn.Module) -> None:
    """Replace each 3D convolution of `encoder` that one frame reaches with a `SingleFrameConv`."""
    for parent in list(encoder.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Conv3d) and name != "time_conv":
                setattr(parent, name, SingleFrameConv(child))


def encode_single_frames(vae: Any, images: Tensor) -> Any:
    """Return the posterior of the NCHW `images` under `vae`, with a time axis of length 1.

    `vae.encode` would keep a copy of each convolution's input for the next frame.
    """
    from diffusers.models.autoencoders.autoencoder_kl_wan import patchify
    from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

    video = patchify(images[:, :, None], vae.config.get("patch_size") or 1)
    return DiagonalGaussianDistribution(vae.quant_conv(vae.encoder(video)))
