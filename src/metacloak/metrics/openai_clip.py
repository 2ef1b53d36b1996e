"""Build transformers' CLIP from a vision-transformer checkpoint in OpenAI's layout."""

from collections.abc import Mapping
from typing import Any

import transformers
from torch import Tensor

_LAYER_PREFIXES = {
    "visual.transformer.resblocks.": "vision_model.encoder.layers.",
    "transformer.resblocks.": "text_model.encoder.layers.",
}
_KEY_REPLACEMENTS = {
    "visual.class_embedding": "vision_model.embeddings.class_embedding",
    "visual.positional_embedding": "vision_model.embeddings.position_embedding.weight",
    "visual.conv1.": "vision_model.embeddings.patch_embedding.",
    "visual.ln_pre.": "vision_model.pre_layrnorm.",
    "visual.ln_post.": "vision_model.post_layernorm.",
    "positional_embedding": "text_model.embeddings.position_embedding.weight",
    "token_embedding.": "text_model.embeddings.token_embedding.",
    "ln_final.": "text_model.final_layer_norm.",
    ".ln_1.": ".layer_norm1.",
    ".ln_2.": ".layer_norm2.",
    ".attn.": ".self_attn.",
    ".c_fc.": ".fc1.",
    ".c_proj.": ".fc2.",
}
_TRANSPOSED_KEYS = {
    "visual.proj": "visual_projection.weight",
    "text_projection": "text_projection.weight",
}
_HEAD_WIDTH = 64


def build_clip(state_dict: Mapping[str, Tensor], eos_token_id: int) -> Any:
    """Return a float32 `CLIPModel`.

    Args:
        state_dict: Every weight, in OpenAI's layout. The model's sizes follow from their shapes.
        eos_token_id: The token at which the text encoder pools.
    """
    vision_config, text_config = (_infer_encoder_config(state_dict, key) for key in _LAYER_PREFIXES)
    vision_config["patch_size"] = state_dict["visual.conv1.weight"].shape[-1]
    text_config["vocab_size"] = len(state_dict["token_embedding.weight"])
    text_config["eos_token_id"] = eos_token_id
    config = transformers.CLIPConfig(
        text_config=text_config,
        vision_config=vision_config,
        projection_dim=state_dict["visual.proj"].shape[1],
    )
    converted: dict[str, Tensor] = {}
    for key, tensor in state_dict.items():
        converted |= _convert_tensor(key, tensor)
    network = transformers.CLIPModel(config)
    network.load_state_dict(converted)
    return network.requires_grad_(False).eval()


def _infer_encoder_config(state_dict: Mapping[str, Tensor], prefix: str) -> dict[str, int]:
    intermediate_size, hidden_size = state_dict[f"{prefix}0.mlp.c_fc.weight"].shape
    layer_keys = (key.removeprefix(prefix) for key in state_dict if key.startswith(prefix))
    return {
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": len({key.split(".")[0] for key in layer_keys}),
        "num_attention_heads": hidden_size // _HEAD_WIDTH,
    }


def _convert_tensor(key: str, tensor: Tensor) -> dict[str, Tensor]:
    """Return the entries in transformers' layout for one entry in OpenAI's."""
    if key in _TRANSPOSED_KEYS:
        return {_TRANSPOSED_KEYS[key]: tensor.T}
    for old, new in (_LAYER_PREFIXES | _KEY_REPLACEMENTS).items():
        key = key.replace(old, new)
    if "in_proj_" not in key:
        return {key: tensor}
    projections = zip("qkv", tensor.chunk(3), strict=True)
    return {key.replace("in_proj_", f"{name}_proj."): chunk for name, chunk in projections}
