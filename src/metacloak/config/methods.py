"""Every method, as settings of Algorithm 1. Imports no torch."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass

from metacloak.config.base import Overrides
from metacloak.config.settings import Settings, UploadSimulationConfig, VisibilityBudget
from metacloak.errors import InputError
from metacloak.registry import Registry, Spec

DEFAULT_METHOD = "metacloak"


@dataclass(frozen=True)
class MethodSpec(Spec):
    """A method's changes to the settings."""

    description: str
    overrides: Overrides | Callable[[Settings], Overrides]
    """The changes, or a plugin's function that computes them from the base settings."""
    _: KW_ONLY
    follows_preset: bool = False
    """Whether `overrides` apply to the preset's settings. Otherwise they apply to the paper's."""
    model_names: tuple[str, ...] = ()
    """The default models of an ensemble."""

    def build_settings(self, preset_settings: Settings) -> Settings:
        """Return the method's settings, given those of the chosen preset."""
        base_settings = preset_settings if self.follows_preset else Settings()
        overrides = self.overrides(base_settings) if callable(self.overrides) else self.overrides
        if not isinstance(overrides, Mapping):
            actual = type(overrides).__name__
            raise InputError(f"A registered method must return a dict of settings, got {actual}.")
        return base_settings.apply_overrides(overrides)


_WHOLE_RADIUS = 255
"""`random_start` is limited to the radius."""
_NO_TRANSFORMS: dict[str, object] = {
    "transforms.blur_kernel": 1,
    "transforms.flip_chance": 0,
    "upload": UploadSimulationConfig(),
}
_NO_META: dict[str, object] = {
    "surrogates": 1,
    "pool_steps": 0,
    "look_ahead": 3,
    "surrogate_steps": 3,
    "reference": True,
}
_ASPL: dict[str, object] = {
    **_NO_META,
    **_NO_TRANSFORMS,
    "steps": 300,
    "training": {"batch_size": 1, "optimizer_reset_interval": 3},
}
_PRETRAINED: dict[str, object] = {
    **_NO_TRANSFORMS,
    "surrogates": 1,
    "pool_steps": 0,
    "look_ahead": 0,
    "surrogate_steps": 0,
    "steps": 100,
}
_ACE: dict[str, object] = {
    **_PRETRAINED,
    "objective": "ace",
    "steps": 150,
    "steps_per_round": 30,
    "pool_steps": 10,
    "surrogate_steps": 10,
    "training": {
        "lora_rank": 4,
        "learning_rate": 1e-4,
        "batch_size": 1,
        "text_encoder": False,
        "class_images": 50,
        "prior_weight": 0.1,
    },
}

_BUILTIN_METHODS = {
    "metacloak": MethodSpec("MetaCloak, with the preset's settings", {}, follows_preset=True),
    "no-meta": MethodSpec(
        "MetaCloak with ASPL's single surrogate in place of the pool", _NO_META, follows_preset=True
    ),
    "no-transforms": MethodSpec(
        "MetaCloak without sampled transforms", _NO_TRANSFORMS, follows_preset=True
    ),
    "recoloradv": MethodSpec(
        "MetaCloak on a color lookup table",
        {"colour_bound": 0.06, "budget": VisibilityBudget()},
        follows_preset=True,
    ),
    "aspl": MethodSpec("One surrogate, trained alternately on clean and protected images", _ASPL),
    "easpl": MethodSpec(
        "ASPL, averaged over several models", _ASPL, model_names=("sd14", "sd15", "sd21")
    ),
    "fsmg": MethodSpec(
        "One surrogate, fine-tuned on clean images and then frozen",
        _PRETRAINED | {"pool_steps": 1000, "reference": True},
    ),
    "advdm": MethodSpec("Maximizes the pretrained model's denoising error", _PRETRAINED),
    "mist": MethodSpec(
        "AdvDM with a target texture", _PRETRAINED | {"objective": "mist", "prompt": "a photo"}
    ),
    "photoguard": MethodSpec(
        "Moves the latents to those of plain gray",
        _PRETRAINED | {"objective": "encoder", "target": "grey", "steps": 1000},
    ),
    "photoguard-diffusion": MethodSpec(
        "Moves the result of a short edit to plain gray",
        _PRETRAINED | {"objective": "edit", "steps": 200},
    ),
    "glaze": MethodSpec(
        "Moves the latents to a target's, under a perceptual penalty; not the Glaze app",
        _PRETRAINED | {"objective": "glaze", "steps": 500, "step_decay": 0.9, "momentum": 0.9},
    ),
    "ace": MethodSpec("Moves a LoRA surrogate's predicted noise to a target's latents", _ACE),
    "simac": MethodSpec(
        "ASPL on the timesteps with large gradients", _ASPL | {"timestep_search": 50}
    ),
    "pid": MethodSpec(
        "Moves the VAE's posterior away from the original's",
        _PRETRAINED | {"objective": "pid", "steps": 1000, "random_start": _WHOLE_RADIUS},
    ),
}
METHODS = Registry("method", _BUILTIN_METHODS)
