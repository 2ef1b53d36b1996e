"""The architectures of published pipelines and autoencoders, narrow and with random weights."""

import diffusers
import torch
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

from metacloak import mini

BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
UNET_CONFIG = {"sample_size": 16, "layers_per_block": 1, "norm_num_groups": 8}


def make_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def make_vae_config(block_count, width):
    return {
        "down_block_types": ("DownEncoderBlock2D",) * block_count,
        "up_block_types": ("UpDecoderBlock2D",) * block_count,
        "block_out_channels": (width,) * block_count,
        "norm_num_groups": 32 if width == 32 else 2,
    }


def load_tokenizer(**config):
    return CLIPTokenizer.from_pretrained(mini.MODEL / "tokenizer", model_max_length=77, **config)


def make_text_config(width, layer_count, **config):
    tokenizer = load_tokenizer()
    return CLIPTextConfig(
        hidden_size=width,
        intermediate_size=32,
        num_hidden_layers=layer_count,
        vocab_size=len(tokenizer),
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        **config,
    )


def build_pipeline(version):
    """Return `sd1` (epsilon), `sd2` (v) or `sdxl`, for images of 32 px."""
    torch.manual_seed(0)
    return build_xl_pipeline() if version == "sdxl" else build_sd_pipeline(version == "sd2")


def build_sd_pipeline(is_sd2):
    return diffusers.StableDiffusionPipeline(
        unet=diffusers.UNet2DConditionModel(
            **UNET_CONFIG,
            block_out_channels=(32, 32, 32, 32),
            cross_attention_dim=32,
            attention_head_dim=(1, 2, 4, 4) if is_sd2 else 8,
            use_linear_projection=is_sd2,
        ),
        vae=diffusers.AutoencoderKL(**make_vae_config(2, 32), sample_size=768),
        text_encoder=CLIPTextModel(make_text_config(32, 1)),
        tokenizer=load_tokenizer(),
        scheduler=diffusers.PNDMScheduler(
            **BETAS,
            prediction_type="v_prediction" if is_sd2 else "epsilon",
            skip_prk_steps=True,
            steps_offset=1,
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def build_xl_pipeline():
    """The widths and the tokenizers' padding all differ, so that swapping two fails a test."""
    return diffusers.StableDiffusionXLPipeline(
        unet=diffusers.UNet2DConditionModel(
            **UNET_CONFIG,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            block_out_channels=(16, 32),
            transformer_layers_per_block=(1, 2),
            cross_attention_dim=16 + 32,
            attention_head_dim=(2, 4),
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=8,
            projection_class_embeddings_input_dim=24 + 6 * 8,
        ),
        vae=diffusers.AutoencoderKL(**make_vae_config(2, 32), scaling_factor=0.13025),
        text_encoder=CLIPTextModel(make_text_config(16, 2)),
        text_encoder_2=CLIPTextModelWithProjection(make_text_config(32, 2, projection_dim=24)),
        tokenizer=load_tokenizer(),
        tokenizer_2=load_tokenizer(pad_token="!"),
        scheduler=diffusers.EulerDiscreteScheduler(
            **BETAS, steps_offset=1, timestep_spacing="leading"
        ),
        add_watermarker=False,
    )


def build_autoencoder(family):
    """Return the autoencoder of `family`, with its published depth and latent channels."""
    torch.manual_seed(0)
    match family:
        case "flux":
            return diffusers.AutoencoderKL(
                **make_vae_config(4, 8),
                latent_channels=16,
                scaling_factor=0.3611,
                shift_factor=0.1159,
                use_quant_conv=False,
                use_post_quant_conv=False,
            )
        case "flux2":
            vae = diffusers.AutoencoderKLFlux2(**make_vae_config(4, 8))
            vae.bn.running_mean.normal_()
            vae.bn.running_var.uniform_(0.5, 4)
            return vae
        case "qwen":
            return diffusers.AutoencoderKLQwenImage(base_dim=4)
        case "wan":
            return diffusers.AutoencoderKLWan(base_dim=4)
        case "wan22":
            patches = {"patch_size": 2, "in_channels": 12, "out_channels": 12}
            return diffusers.AutoencoderKLWan(base_dim=4, is_residual=True, **patches)
        case "sana":
            shapes = {"block_out_channels": (16, 32, 32), "layers_per_block": (1, 1, 1)}
            shapes["qkv_multiscales"] = ((), (), ())
            halves = "encoder", "decoder"
            config = {f"{half}_{key}": shapes[key] for half in halves for key in shapes}
            return diffusers.AutoencoderDC(**config, scaling_factor=0.41407)
        case "taesd":
            widths = (8,) * 4
            return diffusers.AutoencoderTiny(
                encoder_block_out_channels=widths, decoder_block_out_channels=widths
            )
