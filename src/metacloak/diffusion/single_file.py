"""Identify the model in a single `.safetensors` file, and its prediction type, from the header."""

import re
from dataclasses import dataclass
from pathlib import Path

import safetensors

UNET_PREFIX = "model.diffusion_model."
TEXT_ENCODER_PREFIXES = {
    "sdxl": ("conditioner.embedders.0.transformer.",),
    "sd21": ("cond_stage_model.model.", "conditioner.embedders.0.model."),
    "sd15": ("cond_stage_model.transformer.",),
}
"""The key prefixes of each family's first text encoder, which identify the family."""

BARE_VAE = "sd-vae"
"""The family of a file that holds only a VAE. The VAEs of SD and SDXL share one architecture."""

_PICKLE_SUFFIXES = {".ckpt", ".pt", ".pth", ".bin"}
_UNSUPPORTED_FILE_TYPES = {
    r"lora[_.]|\.(hada|lokr)_w": "a LoRA, which is not a whole model; use its base model",
    r"(^|\.)(double_blocks|single_transformer_blocks)\.": "a FLUX model",
    r"(^|\.)joint_blocks\.": "a Stable Diffusion 3 model",
    r"^(control_model|controlnet_\w+|input_hint_block)\.": "a ControlNet",
    r"^(string_to_param|emb_params|clip_g$)": "a Textual Inversion embedding",
    r"^down_blocks\.": "one network of a model in diffusers format; use the whole directory",
}
"""By key pattern. They apply only to files without a UNet, since merged models have unused keys."""
_PREDICTION_TYPES = {
    "eps": "epsilon",
    "epsilon": "epsilon",
    "v": "v_prediction",
    "v_prediction": "v_prediction",
}


@dataclass(frozen=True)
class SingleFileInfo:
    """A Stable Diffusion or its VAE in one file, with the keys of the original implementation."""

    path: Path
    shapes: dict[str, list[int]]
    family: str
    prediction_type: str
    has_yaml_prediction: bool
    """Whether `prediction_type` comes from a YAML file. Otherwise it is verified on loading."""

    @property
    def base_alias(self) -> str:
        """The model whose configs and tokenizer this file uses."""
        is_768 = self.family == "sd21" and self.prediction_type == "v_prediction"
        return "sd21-768" if is_768 else self.family

    @property
    def scheduler_overrides(self) -> dict[str, object]:
        """The changes to the scheduler config of `base_alias`."""
        has_zero_terminal_snr = "ztsnr" in self.shapes
        overrides: dict[str, object] = {
            "prediction_type": self.prediction_type,
            "rescale_betas_zero_snr": has_zero_terminal_snr,
        }
        if has_zero_terminal_snr:  # sampling must start at the last timestep, which is pure noise
            overrides["timestep_spacing"] = "trailing"
        return overrides

    @property
    def config_directory(self) -> Path:
        """If this directory exists, it replaces the configs of `base_alias`."""
        return self.path.with_suffix(".configs")


def is_single_file(name: str) -> bool:
    """Return whether `name` is a file, or a missing one that would otherwise parse as a hub id."""
    path = Path(name).expanduser()
    has_weight_suffix = path.suffix in {".safetensors", *_PICKLE_SUFFIXES}
    return path.is_file() or (has_weight_suffix and not path.is_dir())


def read_single_file_info(path: Path) -> SingleFileInfo:
    """Read the header of the file at `path`, and raise `ValueError` if it is not supported."""
    shapes, metadata = _read_header(path)
    family, yaml_type = _detect_family(shapes), _read_yaml_prediction(path.with_suffix(".yaml"))
    header_type = "v" if "v_pred" in shapes else metadata.get("modelspec.prediction_type")
    if family == "sd21" and not (yaml_type or header_type):
        raise ValueError(
            "it is a Stable Diffusion 2.x, and does not state whether it predicts v (the 768 px "
            f"models) or epsilon (the 512 px ones). {format_prediction_hint(path)}"
        )
    prediction_type = yaml_type or header_type or "eps"
    if prediction_type not in _PREDICTION_TYPES:
        raise ValueError(f"it predicts {prediction_type!r}, not epsilon or v")
    return SingleFileInfo(path, shapes, family, _PREDICTION_TYPES[prediction_type], bool(yaml_type))


def format_prediction_hint(path: Path) -> str:
    """Return the instruction for stating the prediction type of the file at `path`."""
    return (
        "Write the line 'parameterization: v' or 'parameterization: eps' into "
        f"{path.with_suffix('.yaml')}"
    )


def _read_header(path: Path) -> tuple[dict[str, list[int]], dict[str, str]]:
    """Return the shape of each tensor, and the metadata."""
    if not path.is_file():
        raise ValueError("there is no such file")
    if path.suffix.lower() in _PICKLE_SUFFIXES:
        raise ValueError(
            f"a {path.suffix} file is a pickle, which can execute code when it is opened"
        )
    try:
        with safetensors.safe_open(path, "numpy") as file:
            shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
            return shapes, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is not a safetensors file, or is truncated ({error})") from error


def _detect_family(shapes: dict[str, list[int]]) -> str:
    def has_prefix(prefix: str | tuple[str, ...]) -> bool:
        return any(key.startswith(prefix) for key in shapes)

    input_shape = shapes.get(f"{UNET_PREFIX}input_blocks.0.0.weight")
    if not input_shape:
        if has_prefix("encoder.down"):
            return BARE_VAE
        for pattern, description in _UNSUPPORTED_FILE_TYPES.items():
            if any(re.search(pattern, key) for key in shapes):
                raise ValueError(f"it is {description}")
        raise ValueError("it holds no Stable Diffusion UNet")
    if has_prefix("edm_"):
        raise ValueError("it is an EDM model, such as Playground, with another noise schedule")
    if input_shape[1] == 9:
        raise ValueError("it is an inpainting model")
    if input_shape[1] in (5, 7, 8):
        raise ValueError("it is a depth, upscaling or editing model, which needs an input image")
    if has_prefix(f"{UNET_PREFIX}label_emb.") and has_prefix("conditioner.embedders.0.model."):
        raise ValueError("it is an SDXL refiner, which only refines the images of another model")
    for family, prefixes in TEXT_ENCODER_PREFIXES.items():
        if has_prefix(prefixes):
            return family
    raise ValueError("it holds a UNet without its text encoder")


def _read_yaml_prediction(path: Path) -> str | None:
    """Read a config of the original implementation, which web UIs store beside a model."""
    if not path.is_file():
        return None
    text = re.sub("#.*", "", path.read_text("utf-8-sig"))
    if match := re.search(r"\bparameterization:\s*[\"']?(\w+)", text):
        return match[1]
    if re.search(r"\bVScaling", text):
        return "v"
    return "eps" if re.search(r"\b(LatentDiffusion|EpsScaling)\b", text) else None
