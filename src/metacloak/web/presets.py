"""Combine the server's options with each preset. Imports no torch."""

from typing import NamedTuple, cast

from metacloak import InputError
from metacloak.config.adaptation import MINIATURE_ALIASES
from metacloak.config.objectives import IDENTITY
from metacloak.protection.config import CloakConfig, ProtectConfig, ProtectOptions
from metacloak.web.downloads import list_face_models
from metacloak.web.session_options import PRESET_NAMES, SessionOptions


class PresetConfigs(NamedTuple):
    """The config of each available preset, and the error of each other one, by name."""

    configs: dict[str, CloakConfig]
    errors: dict[str, InputError]


def merge_options(server_options: ProtectOptions, options: SessionOptions) -> ProtectOptions:
    """Return the keywords of `protect`, without the models that no enabled objective uses.

    Args:
        server_options: The keywords from the command line.
        options: The keywords from the page, which take precedence.
    """
    merged = server_options | cast(ProtectOptions, options.model_dump())
    without_models = merged | ProtectOptions(
        model=None, vae=None, face_model=None, face_detector=None
    )
    settings = ProtectConfig.from_options(without_models).cloak.settings
    if not settings.frame_terms:
        merged |= ProtectOptions(model=None, vae=None)
    if IDENTITY not in settings.terms:
        merged |= ProtectOptions(face_model=None)
    return merged


def build_cloak_config(server_options: ProtectOptions, options: SessionOptions) -> CloakConfig:
    """Return the config for `options` and `server_options`, or raise `InputError`."""
    config = ProtectConfig.from_options(merge_options(server_options, options)).cloak
    if is_offline(server_options):
        given_names = {server_options.get("face_model"), server_options.get("face_detector")}
        if set(list_face_models(config)) - given_names:
            raise InputError(
                "This preset needs face models, and the miniature downloads nothing.",
                hint="Give `face_model` and `face_detector`.",
            )
    return config


def build_preset_configs(server_options: ProtectOptions, options: SessionOptions) -> PresetConfigs:
    """Call `build_cloak_config` on `server_options` and `options` with each preset in turn."""
    presets = PresetConfigs({}, {})
    for name in PRESET_NAMES:
        try:
            preset_options = options.apply_overrides({"preset": name})
            presets.configs[name] = build_cloak_config(server_options, preset_options)
        except InputError as error:
            presets.errors[name] = error
    return presets


def is_offline(server_options: ProtectOptions) -> bool:
    """Return whether `server_options` select a bundled model, which rules out default downloads."""
    return server_options.get("model") in MINIATURE_ALIASES
