"""Build networks from a single file: diffusers renames the keys, and each weight is then checked.

diffusers' `from_single_file` only logs missing weights.
"""

from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from metacloak.diffusion.model_directory import build_random_network, read_config
from metacloak.diffusion.single_file import (
    BARE_VAE,
    TEXT_ENCODER_PREFIXES,
    UNET_PREFIX,
    SingleFileInfo,
)

_KEY_PREFIXES = {
    "unet": (UNET_PREFIX,),
    "vae": ("first_stage_model.",),
    "text_encoder_2": ("conditioner.embedders.1.model.",),
}


def extract_network(
    single_file: SingleFileInfo, config_directory: Path, part: str, dtype: torch.dtype
) -> Any:
    """Return the network `part` of `single_file` in `dtype`, configured by `config_directory`."""
    import accelerate  # type: ignore[import-untyped]  # slow to import

    with accelerate.init_empty_weights():
        network = build_random_network(part, read_config(config_directory, part))
    with safetensors.safe_open(single_file.path, "pt") as file:
        weights = {key: file.get_tensor(key) for key in _list_keys(single_file, part)}
        weights = _match_weights(weights, single_file, network, part)
        weights = {key: weight.to(dtype).contiguous() for key, weight in weights.items()}
    network.load_state_dict(weights, assign=True)
    return network


def check_network(single_file: SingleFileInfo, network: Any, part: str) -> None:
    """Raise `ValueError` unless the header of `single_file` matches `network`, its `part`."""
    keys = _list_keys(single_file, part)
    placeholders = {key: torch.empty(single_file.shapes[key], device="meta") for key in keys}
    _match_weights(placeholders, single_file, network, part)


def _list_keys(single_file: SingleFileInfo, part: str) -> list[str]:
    prefixes = _get_prefixes(single_file, part)
    return [key for key in single_file.shapes if key.startswith(prefixes)]


def _get_prefixes(single_file: SingleFileInfo, part: str) -> tuple[str, ...]:
    if single_file.family == BARE_VAE:
        return "encoder.", "decoder.", "quant_conv.", "post_quant_conv."
    return _KEY_PREFIXES.get(part) or TEXT_ENCODER_PREFIXES[single_file.family]


def _match_weights(
    weights: dict[str, Tensor], single_file: SingleFileInfo, network: Any, part: str
) -> dict[str, Tensor]:
    """Return `weights` as a complete state dict of `network`, or raise `ValueError`."""
    if not weights:
        raise ValueError(f"it holds no {part}")
    expected_shapes = {key: weight.shape for key, weight in network.state_dict().items()}
    try:
        converted = _convert_keys(weights, _get_prefixes(single_file, part), network, part)
    except KeyError as error:
        raise ValueError(f"its {part} lacks the weight {error.args[0]}") from error
    if missing := sorted(expected_shapes.keys() - converted.keys()):
        raise ValueError(f"its {part} lacks {len(missing)} weights, among them {missing[0]}")
    mismatched = [key for key, shape in expected_shapes.items() if converted[key].shape != shape]
    # Text encoders have unused weights: position ids, CLIP's logit scale, and a last layer.
    if part in ("unet", "vae"):
        mismatched += sorted(converted.keys() - expected_shapes.keys())
    base_alias = single_file.base_alias
    if mismatched:
        raise ValueError(f"its {part} is not that of {base_alias}: they differ in {mismatched[0]}")
    if part == "unet" and len(converted) < len(weights):  # the conversion drops unknown keys
        raise ValueError(f"its unet has weights that {base_alias} does not have")
    return {key: converted[key] for key in expected_shapes}


def _convert_keys(
    weights: dict[str, Tensor], prefixes: tuple[str, ...], network: Any, part: str
) -> dict[str, Tensor]:
    from diffusers.loaders import single_file_utils  # slow to import

    if part == "unet":
        return dict(single_file_utils.convert_ldm_unet_checkpoint(weights, network.config))
    if part == "vae":
        if any(key.startswith("encoder.down_blocks.") for key in weights):  # diffusers' own keys
            network._fix_state_dict_keys_on_load(weights)
            return weights
        return dict(single_file_utils.convert_ldm_vae_checkpoint(weights, network.config))
    first_key = next(iter(weights))
    prefix = next(prefix for prefix in prefixes if first_key.startswith(prefix))
    if prefix.endswith(".model."):
        converted = single_file_utils.convert_open_clip_checkpoint(network, weights, prefix)
        # Some tools store the projection as a linear layer, which needs no transposition.
        linear_weight = weights.get(f"{prefix}text_projection.weight")
        if linear_weight is not None:
            converted.setdefault("text_projection.weight", linear_weight)
    else:
        converted = single_file_utils.convert_ldm_clip_checkpoint(weights)
    unused_prefix = "" if hasattr(network, "text_model") else "text_model."
    return {key.removeprefix(unused_prefix): weight for key, weight in converted.items()}
