"""The configs of the published models, for estimates and benchmarks that lack their files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from metacloak.diffusion.model_directory import SCHEDULER

Architecture = dict[str, dict[str, Any]]
"""For each network, the config values that differ from the defaults of its class."""


def _make_text_config(width: int, layer_count: int, activation: str) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "projection_dim": width,
        "num_attention_heads": width // 64,
        "num_hidden_layers": layer_count,
        "hidden_act": activation,
    }


_UNET = {"in_channels": 4, "out_channels": 4, "sample_size": 64}
_VAE = {
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "block_out_channels": (128, 256, 512, 512),
    "layers_per_block": 2,
}
_FLUX_LATENTS = {
    "latent_channels": 16,
    "scaling_factor": 0.3611,
    "shift_factor": 0.1159,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
}
_SD1: Architecture = {
    "unet": _UNET | {"cross_attention_dim": 768, "attention_head_dim": 8},
    "vae": _VAE,
    "text_encoder": _make_text_config(768, 12, "quick_gelu"),
}
_SD2_UNET = _UNET | {
    "cross_attention_dim": 1024,
    "attention_head_dim": (5, 10, 20, 20),
    "use_linear_projection": True,
}
_SD2: Architecture = {
    "unet": _SD2_UNET,
    "vae": _VAE,
    "text_encoder": _make_text_config(1024, 23, "gelu"),
}
_XL_UNET = _SD2_UNET | {
    "sample_size": 128,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "block_out_channels": (320, 640, 1280),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
ARCHITECTURES: Mapping[str, Architecture] = {
    "sd14": _SD1,
    "sd15": _SD1,
    "sd21": _SD2,
    "sd21-768": _SD2 | {"unet": _SD2_UNET | {"sample_size": 96}},
    "sdxl": {
        "unet": _XL_UNET,
        "vae": _VAE | {"scaling_factor": 0.13025},
        "text_encoder": _SD1["text_encoder"],
        "text_encoder_2": _make_text_config(1280, 32, "gelu"),
    },
}
VAE_CONFIGS: Mapping[str, dict[str, Any]] = {
    "sd-vae": _VAE | {"sample_size": 512},
    "sdxl-vae": ARCHITECTURES["sdxl"]["vae"] | {"sample_size": 1024},
    "flux-vae": _VAE | _FLUX_LATENTS | {"sample_size": 1024},
    "flux2-vae": _VAE | {"_class_name": "AutoencoderKLFlux2", "sample_size": 1024},
    "qwen-vae": {"_class_name": "AutoencoderKLQwenImage", "sample_size": 1024},
    "wan-vae": {"_class_name": "AutoencoderKLWan", "sample_size": 1024},
}
"""Of the aliases that are a VAE alone. `sample_size` is the resolution of their pipelines."""
DOWNLOAD_BYTES: Mapping[str, int] = {
    "sd14": 4_300_000_000,
    "sd15": 4_300_000_000,
    "sd21": 5_200_000_000,
    "sd21-768": 5_200_000_000,
    "sdxl": 6_900_000_000,
    "sd-vae": 335_000_000,
    "sdxl-vae": 335_000_000,
}
"""The approximate size of each alias's weights, at the precision that is downloaded."""


def write_configs(directory: Path, architecture: str = "sd15") -> None:
    """Write the configs of the alias `architecture` to `directory`. A dry run needs no more."""
    if architecture in VAE_CONFIGS:
        config = {"_class_name": "AutoencoderKL"} | VAE_CONFIGS[architecture]
        (directory / "config.json").write_text(json.dumps(config))
        return
    networks = ARCHITECTURES[architecture]
    index: dict[str, object] = {"_class_name": "StableDiffusionPipeline"}
    if "text_encoder_2" in networks:
        index = {
            "_class_name": "StableDiffusionXLPipeline",
            "text_encoder_2": ["transformers", "CLIPTextModelWithProjection"],
        }
    scheduler = {
        "beta_start": 0.00085,
        "beta_end": 0.012,
        "beta_schedule": "scaled_linear",
        "prediction_type": "v_prediction" if architecture == "sd21-768" else "epsilon",
        "set_alpha_to_one": False,
        "steps_offset": 1,
    }
    configs = {f"{part}/config.json": config for part, config in networks.items()}
    for path, config in (configs | {"model_index.json": index, SCHEDULER: scheduler}).items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(json.dumps(config))
