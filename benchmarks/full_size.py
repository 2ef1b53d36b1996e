"""Write a full-size Stable Diffusion with random weights: `full_size.py DIRECTORY`."""

import argparse
import re
import tempfile
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

import torch
from isolation import run_isolated
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import CLIPTokenizer

from metacloak import mini
from metacloak.diffusion.architectures import ARCHITECTURES, write_configs
from metacloak.diffusion.model_directory import (
    SCHEDULER,
    build_random_network,
    list_networks,
    read_json,
)

Weights = dict[str, Tensor]


def write_random_model(
    directory: Path, architecture: str = "sd15", dtype: torch.dtype = torch.float32
) -> None:
    """Write `architecture` to `directory` in `dtype`, one network at a time to limit memory."""
    torch.manual_seed(0)
    write_configs(directory, architecture)
    tokenizer = CLIPTokenizer.from_pretrained(mini.MODEL / "tokenizer", model_max_length=77)
    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        for part, config in ARCHITECTURES[architecture].items():
            build_random_network(part, config).save_pretrained(
                directory / part, max_shard_size="20GB"
            )
            if part.startswith("text_encoder"):
                tokenizer.save_pretrained(directory / part.replace("text_encoder", "tokenizer"))
    finally:
        torch.set_default_dtype(default_dtype)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--device` and the options of `open_model_directory` to `parser`."""
    parser.add_argument("--device", default="auto")
    parser.add_argument("--architecture", choices=ARCHITECTURES, default="sd15")
    parser.add_argument("--model", type=Path, help="a model directory, in place of random weights")


@contextmanager
def open_model_directory(arguments: argparse.Namespace) -> Generator[Path]:
    """Yield `arguments.model`, or else a temporary random model of `arguments.architecture`."""
    if arguments.model:
        yield arguments.model
        return
    with tempfile.TemporaryDirectory() as directory:
        run_isolated(write_random_model, Path(directory), arguments.architecture)
        yield Path(directory)


def write_single_file(directory: Path, path: Path) -> None:
    """Write the model in `directory` to `path` with LDM's keys, and its prediction type to YAML."""
    parts = {
        part: load_file(next((directory / part).glob("*.safetensors")))
        for part in list_networks(directory)
    }
    weights = _convert_pipeline(parts, read_json(directory, "unet/config.json"))
    save_file({key: weight.contiguous() for key, weight in weights.items()}, path)
    predicts_velocity = read_json(directory, SCHEDULER).get("prediction_type") == "v_prediction"
    parameterization = "v" if predicts_velocity else "eps"
    path.with_suffix(".yaml").write_text(f"parameterization: {parameterization}\n")


def _convert_pipeline(parts: dict[str, Weights], unet_config: dict[str, object]) -> Weights:
    text = {
        key.removeprefix("text_model."): weight for key, weight in parts["text_encoder"].items()
    }
    groups = {
        "model.diffusion_model.": _convert_unet(parts["unet"], unet_config["layers_per_block"] + 1),
        "first_stage_model.": _convert_vae(parts["vae"]),
    }
    if "text_encoder_2" in parts:
        groups["conditioner.embedders.0.transformer.text_model."] = text
        groups["conditioner.embedders.1.model."] = _convert_text_encoder(parts["text_encoder_2"])
    elif unet_config["use_linear_projection"]:
        groups["cond_stage_model.model."] = _convert_text_encoder(text)
    else:
        groups["cond_stage_model.transformer.text_model."] = text
    return {
        prefix + key: weight for prefix, group in groups.items() for key, weight in group.items()
    }


def _rename_keys(weights: Weights, rules: dict[str, object]) -> Weights:
    for pattern, replacement in rules.items():
        weights = {re.sub(pattern, replacement, key): weight for key, weight in weights.items()}
    return weights


def _convert_unet(weights: Weights, stride: int) -> Weights:
    """LDM numbers its blocks consecutively, with `stride` of them in each level."""

    def rename_block(match: re.Match[str]) -> str:
        direction, level, kind, index = match[1], int(match[2]), match[3], int(match[4])
        prefix = f"input_blocks.{level * stride + 1 + index}"
        if direction == "up":
            prefix = f"output_blocks.{level * stride + index}"
        return f"{prefix}.{int(kind == 'attentions')}"

    def rename_upsampler(match: re.Match[str]) -> str:
        has_attention = f"up_blocks.{match[1]}.attentions.0.norm.weight" in weights
        return f"output_blocks.{(int(match[1]) + 1) * stride - 1}.{1 + has_attention}"

    resnet_names = {
        "norm1": "in_layers.0",
        "conv1": "in_layers.2",
        "norm2": "out_layers.0",
        "conv2": "out_layers.3",
        "time_emb_proj": "emb_layers.1",
        "conv_shortcut": "skip_connection",
    }
    rules = {
        r"(resnets\.\d+\.)(\w+)": lambda match: match[1] + resnet_names[match[2]],
        r"^(down|up)_blocks\.(\d+)\.(resnets|attentions)\.(\d+)": rename_block,
        r"^down_blocks\.(\d+)\.downsamplers\.0\.conv": (
            lambda match: f"input_blocks.{(int(match[1]) + 1) * stride}.0.op"
        ),
        r"^up_blocks\.(\d+)\.upsamplers\.0": rename_upsampler,
        r"^mid_block\.resnets\.(\d)": lambda match: f"middle_block.{2 * int(match[1])}",
        r"^mid_block\.attentions\.0": "middle_block.1",
        r"^time_embedding\.linear_(\d)": lambda match: f"time_embed.{2 * int(match[1]) - 2}",
        r"^add_embedding\.linear_(\d)": lambda match: f"label_emb.0.{2 * int(match[1]) - 2}",
        "^conv_in": "input_blocks.0.0",
        "^conv_norm_out": "out.0",
        "^conv_out": "out.2",
    }
    return _rename_keys(weights, rules)


def _convert_vae(weights: Weights) -> Weights:
    """LDM numbers the decoder's levels in reverse, and its attention uses 1 x 1 convolutions."""
    last_level = max(int(key.split(".")[2]) for key in weights if "up_blocks" in key)
    rules = {
        r"down_blocks\.": "down.",
        r"up_blocks\.(\d)": lambda match: f"up.{last_level - int(match[1])}",
        r"mid_block\.resnets\.(\d)": lambda match: f"mid.block_{int(match[1]) + 1}",
        r"mid_block\.attentions\.0": "mid.attn_1",
        "resnets": "block",
        r"samplers\.0": "sample",
        "conv_shortcut": "nin_shortcut",
        "conv_norm_out": "norm_out",
        "group_norm": "norm",
        r"to_out\.0": "proj_out",
        "to_([qkv])": r"\1",
    }
    renamed = _rename_keys(weights, rules)
    return {
        key: weight[..., None, None] if weight.ndim == 2 else weight
        for key, weight in renamed.items()
    }


def _convert_text_encoder(weights: Weights) -> Weights:
    """OpenCLIP stacks queries, keys and values, and multiplies by its projection from the right."""
    rules = {
        r"^text_model\.": "",
        r"^encoder\.layers": "transformer.resblocks",
        r"^embeddings\.position_embedding\.weight": "positional_embedding",
        r"^embeddings\.": "",
        "final_layer_norm": "ln_final",
        r"layer_norm(\d)": r"ln_\1",
        "fc1": "c_fc",
        "fc2": "c_proj",
        "self_attn": "attn",
    }
    weights = _rename_keys(weights, rules)
    for key in [key for key in weights if "q_proj." in key]:
        stacked = [weights.pop(key.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        weights[key.replace("q_proj.", "in_proj_")] = torch.cat(stacked)
    if "text_projection.weight" in weights:
        weights["text_projection"] = weights.pop("text_projection.weight").T
    return weights


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--architecture", choices=ARCHITECTURES, default="sd15")
    parser.add_argument("--half", action="store_true", help="store the weights in float16")
    parser.add_argument("--single-file", type=Path, metavar="FILE", help="write this as well")
    arguments = parser.parse_args()
    dtype = torch.float16 if arguments.half else torch.float32
    write_random_model(arguments.directory, arguments.architecture, dtype)
    if arguments.single_file:
        write_single_file(arguments.directory, arguments.single_file)
        arguments.single_file.with_suffix(".configs").symlink_to(arguments.directory.resolve())
