"""Load a Stable Diffusion or an autoencoder by alias, hub id, directory or single file."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from metacloak.cache import compute_digest, get_file_signatures
from metacloak.diffusion.autoencoder import Autoencoder, ModelMetadata
from metacloak.diffusion.devices import choose_dtype, set_weight_layout
from metacloak.diffusion.latent_format import VIDEO_CLASSES, LatentFormat
from metacloak.diffusion.model import LatentDiffusionModel
from metacloak.diffusion.model_directory import (
    INDEX_PATH,
    METADATA_PATH,
    is_xl,
    list_networks,
    read_config,
    read_json,
)
from metacloak.diffusion.model_files import (
    ModelFiles,
    open_model_files,
    read_resolution,
    resolve_replacement_vae,
    select_no_parts,
    select_vae,
)
from metacloak.diffusion.networks import load_network, load_scheduler, load_tokenizer
from metacloak.diffusion.single_file import SingleFileInfo, format_prediction_hint
from metacloak.diffusion.single_file_conversion import extract_network
from metacloak.diffusion.single_frame import replace_causal_convolutions
from metacloak.diffusion.winograd import prefers_winograd


class ReplacementVae(NamedTuple):
    """A VAE that replaces a model's own, and the files that it was loaded from."""

    network: Any
    paths: list[Path]


def load_model(
    name: str,
    device: torch.device,
    *,
    trainable: bool = False,
    dtype: torch.dtype | None = None,
    vae: str | None = None,
) -> LatentDiffusionModel:
    """Load a Stable Diffusion pipeline, or raise `ModelError`.

    Args:
        name: An alias, a hub id, a directory or a single file.
        device: Where the networks are stored.
        trainable: Keep the UNet and the text encoders in float32, for full fine-tuning.
        dtype: The data type of computation. Default: that of `choose_dtype`.
        vae: The name of a VAE that replaces the pipeline's own.
    """
    dtype = dtype or choose_dtype(device)
    replacement = _load_replacement_vae(name, vae, device, dtype) if vae else None

    def select_parts(directory: Path) -> list[str]:
        return [part for part in list_networks(directory) if part != "vae" or not vae]

    with open_model_files(name, select_parts, needs_unet=True) as source:
        model = _build_model(source, device, dtype, trainable, replacement)
        _accelerate_networks([model.vae] if trainable else [model.vae, model.unet], device)
        if source.single_file and not source.single_file.has_yaml_prediction:
            _check_prediction_type(model, source.single_file)
        return model


def load_autoencoder(
    name: str, device: torch.device, *, dtype: torch.dtype | None = None, vae: str | None = None
) -> Autoencoder:
    """Load only the VAE of `name`, a bare VAE or a pipeline. The arguments are `load_model`'s."""
    dtype = dtype or choose_dtype(device)
    replacement = _load_replacement_vae(name, vae, device, dtype) if vae else None
    with open_model_files(name, select_no_parts if vae else select_vae) as source:
        autoencoder = _build_autoencoder(source, device, dtype, replacement)
    _accelerate_networks([autoencoder.vae], device)
    if prefers_winograd(device, dtype):
        autoencoder.stores_half_activations = autoencoder.resolution >= 512
    return autoencoder


def get_model_revision(name: str) -> str:
    """Return the commit of the hub model `name`, or a digest of a local model's file contents."""
    with open_model_files(name) as source:
        if source.directory.parent.name == "snapshots" and not source.single_file:
            return source.directory.name
        file_digests = []
        for path in source.list_files():
            with path.open("rb") as file:
                file_digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return compute_digest(*file_digests)


def _load_replacement_vae(
    model_name: str, vae_name: str, device: torch.device, dtype: torch.dtype
) -> ReplacementVae:
    """Load `vae_name`, or raise `ModelError` if its latent format is not that of `model_name`."""
    resolve_replacement_vae(model_name, vae_name)
    with open_model_files(model_name, select_no_parts) as source:
        expected = LatentFormat.from_config(read_config(source.directory, "vae"))
    with open_model_files(vae_name, select_vae) as source:
        network = _load_part(device, source, "vae", _choose_vae_dtype(expected, dtype))
        network.register_to_config(scaling_factor=expected.scaling_factor)
        return ReplacementVae(network, source.list_files())


def _build_autoencoder(
    source: ModelFiles, device: torch.device, dtype: torch.dtype, replacement: ReplacementVae | None
) -> Autoencoder:
    if replacement:
        vae, vae_paths = replacement
    else:
        latent_format = LatentFormat.from_config(read_config(source.directory, "vae"))
        vae_dtype = _choose_vae_dtype(latent_format, dtype)
        vae, vae_paths = _load_part(device, source, "vae", vae_dtype), []
    resolution = read_resolution(source)
    if resolution >= 1024:
        vae.enable_slicing()  # decoding one image takes gigabytes
    metadata = read_model_metadata(source, vae_paths)
    return Autoencoder(
        metadata=metadata, vae=vae, resolution=resolution, device=device, dtype=dtype
    )


def _build_model(
    source: ModelFiles,
    device: torch.device,
    dtype: torch.dtype,
    trainable: bool,
    replacement: ReplacementVae | None,
) -> LatentDiffusionModel:
    directory = source.directory
    components = {"tokenizer": load_tokenizer(directory, "tokenizer")}
    if is_xl(directory):
        index = read_json(directory, INDEX_PATH)
        components["tokenizer_2"] = load_tokenizer(directory, "tokenizer_2")
        components["guides_from_zeros"] = index.get("force_zeros_for_empty_prompt", True)
    overrides = source.single_file.scheduler_overrides if source.single_file else {}
    components["scheduler"] = load_scheduler(
        directory, "scheduler", "DDIMScheduler", clip_sample=False, **overrides
    )
    weight_dtype = torch.float32 if trainable else dtype
    for part in list_networks(directory):
        if part != "vae":
            components[part] = _load_part(device, source, part, weight_dtype)
    autoencoder = _build_autoencoder(source, device, dtype, replacement)
    unet = components["unet"]
    if device.type == "cpu" and unet.config.sample_size <= 16:
        unet.set_default_attn_processor()  # fused attention is slower on such short sequences
    if device.type == "cuda" and not trainable:
        _disable_autocast_in_norms(unet)
    return LatentDiffusionModel(
        metadata=autoencoder.metadata,
        vae=autoencoder.vae,
        resolution=autoencoder.resolution,
        device=device,
        dtype=dtype,
        **components,
    )


def _load_part(device: torch.device, source: ModelFiles, part: str, dtype: torch.dtype) -> Any:
    if source.single_file:
        network = extract_network(source.single_file, source.directory, part, dtype)
    else:
        network = load_network(source.directory, part, dtype)
    if type(network).__name__ in VIDEO_CLASSES:
        replace_causal_convolutions(network.encoder)
    set_weight_layout(network.requires_grad_(False).to(device), device)
    return network


def _accelerate_networks(frozen_networks: list[Any], device: torch.device) -> None:
    from metacloak.diffusion.acceleration import accelerate_network  # imports diffusers

    for network in frozen_networks:
        accelerate_network(network, device)


def _choose_vae_dtype(latent_format: LatentFormat, dtype: torch.dtype) -> torch.dtype:
    if dtype == torch.float16 and not latent_format.supports_float16:
        return torch.float32
    return dtype


def _disable_autocast_in_norms(network: torch.nn.Module) -> None:
    """CUDA's autocast would copy their inputs to float32, in which they already accumulate."""
    for module in network.modules():
        if isinstance(module, torch.nn.GroupNorm | torch.nn.LayerNorm):
            forward = torch.autocast("cuda", enabled=False)(module.forward)
            module.forward = forward  # type: ignore[method-assign]


def _check_prediction_type(model: LatentDiffusionModel, single_file: SingleFileInfo) -> None:
    """Many headers omit the prediction type, and merged models inherit a parent's metadata."""
    correlation = model.measure_noise_correlation()
    if not math.isfinite(correlation):
        raise ValueError("its UNet's output is not finite, so its weights may be damaged")
    if (correlation > 0.5) != (single_file.prediction_type == "epsilon"):
        raise ValueError(
            f"by its header it predicts {single_file.prediction_type}, but its UNet's output "
            f"contradicts that. {format_prediction_hint(single_file.path)}"
        )


def read_model_metadata(source: ModelFiles, vae_paths: Sequence[Path] = ()) -> ModelMetadata:
    """Return the metadata of `source`. `vae_paths` are the files of a replacement VAE."""
    fingerprint = compute_digest(get_file_signatures([*source.list_files(), *vae_paths]))
    if not (source.directory / METADATA_PATH).exists():
        return ModelMetadata(source.name, fingerprint)
    values = read_json(source.directory, METADATA_PATH)
    if values["format"] != 1:
        raise ValueError(f"its {METADATA_PATH} is from a newer release")
    scales = values["learning_rate_scale"], values["token_table_scale"]
    return ModelMetadata(source.name, fingerprint, values["miniature"], *scales)
