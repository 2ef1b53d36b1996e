"""An adapter for Stable Diffusion's x4 upscaler, on images in [0, 1]."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Generator, Tensor

from metacloak.dependencies import suppress_library_output
from metacloak.diffusion.devices import choose_dtype
from metacloak.diffusion.latent_format import LatentFormat
from metacloak.diffusion.model_directory import INDEX_PATH, read_config, read_json
from metacloak.diffusion.model_files import resolve_model_directory, translate_load_errors
from metacloak.diffusion.networks import (
    import_library_class,
    load_network,
    load_scheduler,
    load_tokenizer,
)
from metacloak.errors import NotFiniteError

SCALE = 4
SIZE_MULTIPLE = 8
"""The pipeline resizes an input whose sides are not multiples of this."""
STEP_COUNT = 75

_PIPELINE_CLASS = "StableDiffusionUpscalePipeline"
_UPSCALER_HINT = (
    f"Set `upscaler` to the hub id or directory of a {_PIPELINE_CLASS} with safetensors weights, "
    "or to lanczos, which needs no model but is a weaker attack."
)


@dataclass(frozen=True)
class Upscaler:
    """An upscaling pipeline on a device."""

    name: str
    pipeline: Any

    def upscale_images(
        self,
        images: Tensor,
        noise_level: int,
        generator: Generator,
        prompt: str = "",
        guidance_scale: float = 1,
    ) -> Tensor:
        """Return the images at `SCALE` times their size, on the CPU.

        Args:
            images: NCHW in [0, 1].
            noise_level: The timestep of the noise added to `images`. More discards more detail.
            generator: The source of all noise.
            prompt: The text for every image.
            guidance_scale: The classifier-free guidance. Above 1, each step costs twice as much.
        """
        upscaled: Tensor = self.pipeline(
            [prompt] * len(images),
            images,
            num_inference_steps=STEP_COUNT,
            guidance_scale=guidance_scale,
            noise_level=noise_level,
            generator=generator,
            output_type="pt",
        ).images
        if not upscaled.isfinite().all():
            raise NotFiniteError(
                f"The upscaler {self.name!r} returned NaN or infinite pixels.",
                hint="Its weights may be damaged.",
            )
        return upscaled.cpu()


def load_upscaler(name: str, device: torch.device, dtype: torch.dtype | None = None) -> Upscaler:
    """Load the hub id or directory `name` onto `device`. The VAE, unlike `dtype`, is float32."""
    dtype = dtype or choose_dtype(device)
    dtypes = {"unet": dtype, "text_encoder": dtype, "vae": torch.float32}  # it overflows float16
    with translate_load_errors(f"The upscaler {name!r}", _UPSCALER_HINT):
        directory = resolve_model_directory(name, _check_architecture, lambda _: list(dtypes))
        components = {
            **{part: load_network(directory, part, dtypes[part]) for part in dtypes},
            "tokenizer": load_tokenizer(directory),
            "scheduler": load_scheduler(directory, "scheduler", "DDIMScheduler", clip_sample=False),
            "low_res_scheduler": load_scheduler(directory, "low_res_scheduler", "DDPMScheduler"),
        }
    with suppress_library_output():
        pipeline = import_library_class(f"diffusers:{_PIPELINE_CLASS}")(**components)
    pipeline.set_progress_bar_config(disable=True)
    return Upscaler(name, pipeline.to(device, silence_dtype_warnings=True))


def _check_architecture(directory: Path) -> None:
    class_name = read_json(directory, INDEX_PATH).get("_class_name")
    if class_name != _PIPELINE_CLASS:
        raise ValueError(f"it is a {class_name}")
    scale = LatentFormat.from_config(read_config(directory, "vae")).stride
    if scale != SCALE:
        raise ValueError(f"its scale is {scale}, not {SCALE}")
