"""The components and configs of a model directory in diffusers format.

An unusable directory raises `ValueError` with a clause that completes "cannot be loaded:".
"""

import json
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Never

from metacloak.dependencies import preload_bitsandbytes, suppress_library_output
from metacloak.diffusion.latent_format import LatentFormat, get_autoencoder_class

WEIGHT_FILE_STEMS = {
    "unet": "diffusion_pytorch_model",
    "vae": "diffusion_pytorch_model",
    "text_encoder": "model",
    "text_encoder_2": "model",
}
"""By network. A `part` is one of these keys, which is also the network's subdirectory."""
INDEX_PATH = "model_index.json"
METADATA_PATH = "metacloak.json"
SCHEDULER = "scheduler/scheduler_config.json"

_NETWORK_CLASSES = {
    "unet": "diffusers:UNet2DConditionModel",
    "text_encoder": "transformers:CLIPTextModel",
    "text_encoder_2": "transformers:CLIPTextModelWithProjection",
}
_UNSUPPORTED_UNET_KEYS = (
    "class_embed_type",
    "num_class_embeds",
    "time_cond_proj_dim",
    "encoder_hid_dim",
)


class _JsonObject(dict[str, Any]):
    """Reports a missing key as a defect of the file at `path`."""

    path = "its config"

    def __missing__(self, key: str) -> Never:
        raise ValueError(f"{self.path} has no key {key!r}")


def read_json(directory: Path, path: str) -> dict[str, Any]:
    """Return the JSON object in the file at `path`, which is relative to `directory`."""
    if not (directory / path).is_file():
        raise ValueError(f"it has no {path}")
    try:
        values = _JsonObject(json.loads((directory / path).read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a JSON object") from error
    values.path = path
    return values


def read_config(directory: Path, part: str) -> dict[str, Any]:
    """Return the config of the network `part` of the model in `directory`."""
    return read_json(directory, "config.json" if is_bare_vae(directory) else f"{part}/config.json")


def get_part_directory(directory: Path, part: str) -> Path:
    """Return the directory with the config and the weights of the network `part`."""
    return directory if is_bare_vae(directory) else directory / part


def is_bare_vae(directory: Path) -> bool:
    """Return whether `directory` holds one network, with no pipeline around it."""
    return (directory / "config.json").is_file() and not (directory / INDEX_PATH).exists()


def has_unet(directory: Path) -> bool:
    """Return False for a bare VAE, and for a pipeline such as FLUX, of which only the VAE loads."""
    if is_bare_vae(directory):
        return False
    return "unet" in read_json(directory, INDEX_PATH) or (directory / "unet").is_dir()


def is_xl(directory: Path) -> bool:
    """Return whether `directory` holds an SDXL pipeline."""
    if not has_unet(directory):
        return False
    return read_config(directory, "unet").get("addition_embed_type") == "text_time"


def has_configs(directory: Path) -> bool:
    """Return whether `directory` has the config or vocabulary of each component that is used."""
    if not (directory / INDEX_PATH).is_file():
        return is_bare_vae(directory)
    if not has_unet(directory):
        return (directory / "vae/config.json").is_file()
    for part, entry in read_json(directory, INDEX_PATH).items():
        if not isinstance(entry, list) or None in entry:
            continue
        names = {path.name for path in directory.glob(f"{part}/*") if path.is_file()}
        if part in WEIGHT_FILE_STEMS and "config.json" not in names:
            return False
        if part.endswith("scheduler") and "scheduler_config.json" not in names:
            return False
        has_vocabulary = "tokenizer.json" in names or names >= {"vocab.json", "merges.txt"}
        if part in ("tokenizer", "tokenizer_2") and not has_vocabulary:
            return False
    return True


def list_networks(directory: Path) -> list[str]:
    """Return the networks of `directory` that can be loaded. Only SDXL has `text_encoder_2`."""
    if not has_unet(directory):
        return ["vae"]
    return [part for part in WEIGHT_FILE_STEMS if part != "text_encoder_2" or is_xl(directory)]


def list_model_files(directory: Path) -> list[Path]:
    """Return the files in `directory` that the loaded model depends on."""
    if is_bare_vae(directory):
        patterns = ["config.json", "diffusion_pytorch_model*.safetensors"]
    elif has_unet(directory):
        parts = *WEIGHT_FILE_STEMS, "tokenizer", "tokenizer_2", "scheduler"
        patterns = [*(f"{part}/*" for part in parts), METADATA_PATH]
    else:
        patterns = ["vae/*"]
    paths = [path for pattern in patterns for path in sorted(directory.glob(pattern))]
    return [path for path in paths if path.is_file()]


def check_architecture(directory: Path) -> None:
    """Raise `ValueError` unless `directory` holds SD 1.x, 2.x or XL, or a supported autoencoder."""
    if has_unet(directory):
        _check_pipeline(directory)
    vae_config = read_config(directory, "vae")
    if is_bare_vae(directory) and "_class_name" not in vae_config:
        raise ValueError("it is neither a diffusers pipeline nor an autoencoder")
    if LatentFormat.from_config(vae_config).is_shifted and has_unet(directory):
        raise ValueError("its VAE shifts its latents, which Stable Diffusion's does not")


def import_network_class(part: str, config: Mapping[str, Any]) -> Any:
    """Return the class of the network `part` with `config`. The first call takes seconds."""
    preload_bitsandbytes()
    if part == "vae":
        return resolve_name(f"diffusers:{get_autoencoder_class(config)}")
    return resolve_name(_NETWORK_CLASSES[part])


def build_random_network(part: str, config: Mapping[str, Any]) -> Any:
    """Return the network `part` with `config` and random weights, in evaluation mode."""
    network_class = import_network_class(part, config)
    with translate_library_errors(part):
        if part in ("unet", "vae"):
            return network_class.from_config(dict(config)).eval()
        return network_class(network_class.config_class.from_dict(dict(config))).eval()


@contextmanager
def translate_library_errors(part: str) -> Generator[None]:
    """Silence one library call that reads `part`, and turn its failure into `ValueError`."""
    with suppress_library_output():
        try:
            yield
        except Exception as error:  # on a damaged file, tokenizers raises a plain `Exception`
            raise ValueError(f"its {part} is invalid ({error})") from error


def _check_pipeline(directory: Path) -> None:
    index, unet_config = read_json(directory, INDEX_PATH), read_config(directory, "unet")
    if index.get("requires_aesthetics_score"):
        raise ValueError("it is an SDXL refiner, which only refines the images of another model")
    expected_embedding = "text_time" if "text_encoder_2" in index else None
    if (
        any(unet_config.get(key) for key in _UNSUPPORTED_UNET_KEYS)
        or unet_config.get("addition_embed_type") != expected_embedding
        or unet_config["in_channels"] != unet_config["out_channels"]
    ):
        raise ValueError(f"it is a {index.get('_class_name')} without a plain text-to-image UNet")
    scheduler_config = read_json(directory, SCHEDULER)
    prediction_type = scheduler_config.get("prediction_type", "epsilon")
    if prediction_type not in ("epsilon", "v_prediction"):
        raise ValueError(f"it predicts {prediction_type!r}, not epsilon or v")
    if "sigma_data" in scheduler_config:
        raise ValueError("it is an EDM model, such as Playground, with another noise schedule")
