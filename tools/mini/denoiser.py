"""The miniature's text encoder and UNet, trained together on the VAE's latents."""

from pathlib import Path

import torch
import torch.nn.functional as F
from architectures import Architecture
from dataset import Dataset
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from fitting import fit_model, use_fast_precision
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor, nn
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

WORDS = ("photo", "of", "dslr", "portrait", "person", "sks")
BATCH_SIZE = 48


def build_tokenizer() -> CLIPTokenizer:
    """CLIP's byte-level BPE, with merges for the few words that captions use."""
    alphabet = sorted(ByteLevel.alphabet())
    tokens, merges = [*alphabet, *(f"{letter}</w>" for letter in alphabet)], []
    for word in WORDS:
        pieces = [*word[:-1], f"{word[-1]}</w>"]
        for end in range(1, len(pieces)):
            merges.append(("".join(pieces[:end]), pieces[end]))
    merges = list(dict.fromkeys(merges))
    tokens += [*("".join(pair) for pair in merges), "<|startoftext|>", "<|endoftext|>"]
    vocab = {token: index for index, token in enumerate(tokens)}
    return CLIPTokenizer(vocab=vocab, merges=merges, model_max_length=16)


def train_denoiser(
    data: Dataset, vae: AutoencoderKL, shape: Architecture, steps: int, checkpoint_path: Path
) -> dict[str, object]:
    """Return every part of a pipeline but the VAE.

    Some captions name their subject, as web captions name celebrities: a token whose embedding is
    a function of the identity. That function is discarded, and leaves a text space in which a
    new face can be expressed. In other captions the name is any token, and means nothing.
    """
    tokenizer = build_tokenizer()
    text_encoder = CLIPTextModel(
        CLIPTextConfig(
            vocab_size=len(tokenizer),
            hidden_size=shape.text_width,
            intermediate_size=2 * shape.text_width,
            num_hidden_layers=2,
            num_attention_heads=2,
            max_position_embeddings=tokenizer.model_max_length,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
        )
    )
    with use_fast_precision():
        batches = data.pixels.split(64)
        latents = torch.cat([vae.encode(x / 127.5 - 1).latent_dist.mean.float() for x in batches])
    unet = UNet2DConditionModel(
        sample_size=latents.shape[-1],
        in_channels=latents.shape[1],
        out_channels=latents.shape[1],
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=shape.unet_channels,
        layers_per_block=1,
        norm_num_groups=1,
        attention_head_dim=shape.head_counts,
        cross_attention_dim=shape.text_width,
        time_embedding_dim=128,
        use_linear_projection=True,
    )
    unet.set_default_attn_processor()  # over 64 positions, faster on a CPU than fused attention
    scheduler = DDPMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        prediction_type="v_prediction",
        clip_sample=False,
        steps_offset=1,
    )
    name_embedder = nn.Sequential(
        nn.Linear(data.identities.shape[1], 128), nn.SiLU(), nn.Linear(128, shape.text_width)
    )

    styles = ("a photo of", "a dslr portrait of")
    prompts = [f"{style} {token} person" for token in ("sks", "a") for style in styles]
    captions = tokenizer([*prompts, ""], padding="max_length", return_tensors="pt").input_ids
    name_token = tokenizer.convert_tokens_to_ids("sks</w>")

    def compute_loss() -> Tensor:
        indices, kind = torch.randint(len(latents), (BATCH_SIZE,)), torch.rand(BATCH_SIZE)
        ids = captions[torch.where(kind > 0.92, 4, data.studio[indices] + 2 * (kind > 0.62))]
        is_name_token = ids == name_token
        ids = torch.where(is_name_token, torch.randint(tokenizer.bos_token_id, ids.shape), ids)
        uses_name = (is_name_token & (kind < 0.5)[:, None])[..., None]
        names = 0.1 * name_embedder(4 * data.identities[indices] - 2).float()[:, None]
        with text_encoder.get_input_embeddings().register_forward_hook(
            lambda _module, _inputs, embeddings: torch.where(uses_name, names, embeddings)
        ):
            text = text_encoder(ids).last_hidden_state
        clean = latents[indices].contiguous(memory_format=torch.channels_last)
        noise, timesteps = torch.randn_like(clean), torch.randint(1000, (BATCH_SIZE,))
        predicted = unet(scheduler.add_noise(clean, noise, timesteps), timesteps, text).sample
        return F.mse_loss(predicted.float(), scheduler.get_velocity(clean, noise, timesteps))

    fit_model(
        nn.ModuleList([unet, text_encoder, name_embedder]),
        compute_loss,
        steps,
        2e-3,
        checkpoint_path,
    )
    return dict(unet=unet, text_encoder=text_encoder, tokenizer=tokenizer, scheduler=scheduler)
