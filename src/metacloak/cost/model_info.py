"""Read the properties of a model from its JSON configs, without loading any network."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

from metacloak.cost.networks import Config
from metacloak.cost.pass_costs import ModelCost
from metacloak.diffusion.architectures import ARCHITECTURES, VAE_CONFIGS
from metacloak.diffusion.model_directory import (
    SCHEDULER,
    build_random_network,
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
)

_BETA_SCHEDULES = "linear", "scaled_linear", "squaredcos_cap_v2"


@dataclass(frozen=True)
class ModelInfo:
    """What the configs of a pipeline or of a bare VAE state."""

    name: str
    resolution: int
    """The side length of training images, in pixels."""
    miniature: bool
    configs: Mapping[str, Config]
    """For each network, by its directory name in a pipeline."""
    cost: ModelCost
    fingerprint: str | None = None
    """As in `ModelMetadata`. None if the configs are not from the model's files."""

    @property
    def has_unet(self) -> bool:
        return "unet" in self.configs

    def extract_vae(self) -> Self:
        """Return the properties of the VAE alone, which is all that some objectives load."""
        configs = {"vae": self.configs["vae"]}
        return replace(self, configs=configs, cost=ModelCost.from_configs(configs, self.resolution))


def read_model_info(name: str, *, needs_unet: bool = False, vae: str | None = None) -> ModelInfo:
    """Return the properties of a model. For a hub model, only the configs are downloaded.

    Args:
        name: An alias, a hub id, a directory or a single file.
        needs_unet: Whether to reject a bare VAE.
        vae: A VAE that replaces the model's own.

    Raises:
        ModelError: If the configs or the header show that the model cannot be loaded.
    """
    from metacloak.diffusion.loading import read_model_metadata

    vae_files = resolve_replacement_vae(name, vae) if vae else None
    with open_model_files(name, select_no_parts, needs_unet=needs_unet) as files:
        configs = {
            part: read_config(files.directory, part) for part in list_networks(files.directory)
        }
        if vae_files:
            configs["vae"] = read_config(vae_files.directory, "vae")
        if needs_unet:
            _validate_scheduler(files)
        resolution = read_resolution(files)
        metadata = read_model_metadata(files, vae_files.list_files() if vae_files else [])
        cost = ModelCost.from_configs(configs, resolution)
    return ModelInfo(name, resolution, metadata.miniature, configs, cost, metadata.fingerprint)


def check_single_file(name: str, parts: Iterable[str]) -> None:
    """Raise `ModelError` if `name` is a single file whose header does not match its `parts`.

    The mapping of its keys is diffusers', so that library is imported for a single file.
    """
    with open_model_files(name, select_no_parts) as files:
        if files.single_file is None:
            return
        import torch

        from metacloak.diffusion.single_file_conversion import check_network

        for part in parts:
            with torch.device("meta"):
                network = build_random_network(part, read_config(files.directory, part))
            check_network(files.single_file, network, part)


def find_model_info(name: str, *, needs_unet: bool = False, vae: str | None = None) -> ModelInfo:
    """As `read_model_info`, but a published model's alias needs no file and no download."""
    if name in ARCHITECTURES or (name in VAE_CONFIGS and not needs_unet):
        return get_published_info(name)
    return read_model_info(name, needs_unet=needs_unet, vae=None if vae in VAE_CONFIGS else vae)


@cache
def get_published_info(alias: str) -> ModelInfo:
    """Return the properties of the published model `alias`, from the table of architectures."""
    if alias in VAE_CONFIGS:
        configs, resolution = {"vae": VAE_CONFIGS[alias]}, VAE_CONFIGS[alias]["sample_size"]
    else:
        configs = ARCHITECTURES[alias]
        resolution = 8 * configs["unet"]["sample_size"]
    return ModelInfo(alias, resolution, False, configs, ModelCost.from_configs(configs, resolution))


def _validate_scheduler(files: ModelFiles) -> None:
    config = read_json(files.directory, SCHEDULER)
    schedule = config.get("beta_schedule", "linear")
    if schedule not in _BETA_SCHEDULES and config.get("trained_betas") is None:
        raise ValueError(f"its scheduler has the unsupported beta_schedule {schedule!r}")
