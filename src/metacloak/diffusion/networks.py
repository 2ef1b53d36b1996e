"""Load the components of a model directory with diffusers and transformers."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from metacloak.dependencies import preload_bitsandbytes
from metacloak.diffusion.model_directory import (
    get_part_directory,
    import_network_class,
    read_config,
    read_json,
    translate_library_errors,
)


def load_network(directory: Path, part: str, dtype: torch.dtype) -> Any:
    """Load the network `part` of the model in `directory`, in `dtype`, with all its weights."""
    part_directory = get_part_directory(directory, part)
    paths = list(part_directory.glob("*.safetensors"))
    if not paths:
        raise ValueError(f"it has no safetensors weights in {part}/")
    network_class = import_network_class(part, read_config(directory, part))
    with translate_library_errors(part):
        network, loading_info = network_class.from_pretrained(
            part_directory,
            dtype=dtype,
            variant="fp16" if all(".fp16" in path.name for path in paths) else None,
            use_safetensors=True,
            output_loading_info=True,
        )
    if missing := sorted(loading_info["missing_keys"]):  # the libraries initialize these randomly
        raise ValueError(f"{part}/ lacks {len(missing)} weights, among them {missing[0]}")
    return network


def load_tokenizer(directory: Path, part: str = "tokenizer") -> Any:
    """Load the CLIP tokenizer in the subdirectory `part` of `directory`."""
    if not any((directory / part / name).is_file() for name in ("tokenizer.json", "vocab.json")):
        raise ValueError(f"its {part} has no vocabulary")  # transformers would build an empty one
    tokenizer_class = import_library_class("transformers:CLIPTokenizer")
    with translate_library_errors(part):
        return tokenizer_class.from_pretrained(directory / part)


def load_scheduler(directory: Path, part: str, class_name: str, **overrides: object) -> Any:
    """Build the scheduler `class_name` from the config in `directory / part`, with `overrides`."""
    config = read_json(directory, f"{part}/scheduler_config.json")
    scheduler_class = import_library_class(f"diffusers:{class_name}")
    with translate_library_errors(part):
        return scheduler_class.from_config(dict(config), **overrides)


def import_library_class(reference: str) -> Any:
    """Return the class of diffusers or transformers at `reference`, a `module:name`."""
    preload_bitsandbytes()
    return resolve_name(reference)
