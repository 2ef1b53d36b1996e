"""Add trainable float32 parameters to frozen networks: a LoRA, or a token embedding."""

from typing import Any

import torch
from torch import Generator, Tensor, nn

from metacloak.dependencies import preload_bitsandbytes
from metacloak.diffusion.prompts import SUBJECT_TOKEN

_ATTENTION_PROJECTIONS = [
    *("to_q", "to_k", "to_v", "to_out.0"),  # in a UNet
    *("q_proj", "k_proj", "v_proj", "out_proj"),  # in a text encoder
]


def add_lora(network: nn.Module, rank: int, generator: Generator) -> list[nn.Parameter]:
    """Add a LoRA of `rank` to each attention projection of `network`, and return its weights."""
    preload_bitsandbytes()
    import peft  # slow to import

    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=_ATTENTION_PROJECTIONS)
    with torch.random.fork_rng(devices=[]):  # peft would advance the caller's global generator
        peft.inject_adapter_in_model(config, network)
    for module in network.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.cast_input_dtype_enabled = False  # autocast would only cast it back
    weights = {name: weight for name, weight in network.named_parameters() if "lora_" in name}
    for name, weight in weights.items():
        initial_value = torch.zeros(weight.shape)
        if "lora_A" in name:
            initial_value.normal_(std=1 / rank, generator=generator)
        weight.requires_grad_(False).data = initial_value.to(weight.device)
    return list(weights.values())


def add_subject_token(tokenizer: Any, text_encoder: Any, class_name: str) -> nn.Parameter:
    """Return a new embedding that `text_encoder` uses for the subject's token.

    It starts as the mean embedding of the tokens of `class_name` under `tokenizer`.
    """
    table = text_encoder.get_input_embeddings()
    words = [SUBJECT_TOKEN, class_name]
    subject_ids, class_ids = tokenizer(words, add_special_tokens=False).input_ids
    embedding = nn.Parameter(table.weight[class_ids].float().mean(0), requires_grad=False)

    def replace_embedding(_: nn.Module, inputs: tuple[Tensor], rows: Tensor) -> Tensor:
        is_subject = inputs[0][..., None] == subject_ids[-1]
        return torch.where(is_subject, embedding.to(rows.dtype), rows)

    table.register_forward_hook(replace_embedding)
    return embedding
