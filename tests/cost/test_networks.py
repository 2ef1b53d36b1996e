"""Hold the formulas to diffusers' and transformers' classes, under torch's FLOP counter."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from metacloak import mini
from metacloak.cost.autoencoders import count_autoencoder
from metacloak.cost.model_info import get_published_info, read_model_info
from metacloak.cost.networks import count_text_encoders, count_unet
from metacloak.diffusion.architectures import ARCHITECTURES, VAE_CONFIGS
from metacloak.diffusion.model_directory import build_random_network, read_config

MINI_UNET = read_config(mini.MODEL, "unet")
PRUNED_XL_UNET = ARCHITECTURES["sdxl"]["unet"] | {  # as in SSD-1B, with fewer layers
    "transformer_layers_per_block": [[1, 1], [1, 2], [2, 1]],
    "reverse_transformer_layers_per_block": [[1, 1, 2], [2, 1, 1], 1],
    "mid_block_type": "UNetMidBlock2D",
}
DEEP_COMPRESSION_VAE = {
    "_class_name": "AutoencoderDC",
    "encoder_block_out_channels": [128, 256, 512],
    "encoder_block_types": ["ResBlock", "ResBlock", "EfficientViTBlock"],
    "encoder_layers_per_block": [2, 2, 3],
    "encoder_qkv_multiscales": [[], [], [5]],
    "downsample_block_type": "Conv",
}


def build_meta_network(part, config):
    with torch.device("meta"):
        return build_random_network(part, config)


def count_parameters(*networks):
    return sum(weight.numel() for network in networks for weight in network.parameters())


def count_flops(network, *inputs, **keywords):
    with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(*(torch.empty(shape) for shape in inputs), **keywords)
    return counter.get_total_flops()


def get_forward_flops(cost):
    return cost.weight_flops + cost.context_flops + cost.attention_flops


@pytest.mark.parametrize(
    "config",
    [MINI_UNET, MINI_UNET | {"mid_block_type": None, "layers_per_block": [2, 1]}, PRUNED_XL_UNET],
    ids=["mini", "no-middle-block", "pruned-xl"],
)
def test_count_unet_is_exact(config):
    unet, side = build_meta_network("unet", config), config["sample_size"]
    shapes = (1, config["in_channels"], side, side), (1,), (1, 77, config["cross_attention_dim"])
    conditions = {"text_embeds": (1, 1280), "time_ids": (1, 6)}
    conditions = {key: torch.empty(shape, device="meta") for key, shape in conditions.items()}
    cost = count_unet(config, 77)
    assert cost.parameter_count == count_parameters(unet)
    assert get_forward_flops(cost) == count_flops(unet, *shapes, added_cond_kwargs=conditions)


@pytest.mark.parametrize(
    "config", [read_config(mini.MODEL, "vae"), VAE_CONFIGS["flux-vae"], VAE_CONFIGS["flux2-vae"]]
)
def test_count_autoencoder_is_exact_for_kl_classes(config):
    vae = build_meta_network("vae", config)
    encoder, decoder = count_autoencoder(config, 256)
    latent_shape = 1, vae.config.latent_channels, 32, 32
    assert encoder.parameter_count + decoder.parameter_count == count_parameters(vae)
    assert get_forward_flops(encoder) == count_flops(vae.encode, (1, 3, 256, 256))
    assert get_forward_flops(decoder) == count_flops(vae.decode, latent_shape)


@pytest.mark.parametrize(
    "config",
    [
        {"_class_name": "AutoencoderTiny", "encoder_block_out_channels": [64] * 4},
        DEEP_COMPRESSION_VAE,
    ],
)
def test_count_autoencoder_approximates_other_encoders(config):
    expected = count_flops(build_meta_network("vae", config).encoder, (1, 3, 256, 256))
    assert get_forward_flops(count_autoencoder(config, 256)[0]) == pytest.approx(expected, rel=0.05)


def test_count_text_encoders_has_the_parameters_of_both_classes():
    config = read_config(mini.MODEL, "text_encoder")
    encoders = [build_meta_network(part, config) for part in ("text_encoder", "text_encoder_2")]
    assert count_text_encoders([config, config]).parameter_count == count_parameters(*encoders)


@pytest.mark.parametrize(
    ("alias", "expected"), [("sd15", 859_520_964), ("sd21", 865_910_724), ("sdxl", 2_567_463_684)]
)
def test_published_unet_has_its_published_parameter_count(alias, expected):
    assert get_published_info(alias).cost.unet.parameter_count == expected


def test_read_model_info_describes_pipeline_and_bare_vae():
    pipeline, vae = read_model_info("mini"), read_model_info(str(mini.MODEL / "vae"))
    assert (pipeline.resolution, pipeline.miniature, pipeline.has_unet) == (64, True, True)
    assert (vae.resolution, vae.has_unet) == (64, False)
    assert vae.cost == pipeline.extract_vae().cost
