"""The keywords of `protect`, and the `CloakConfig` that they resolve to. Imports no torch."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal, Self, TypedDict

from pydantic import Field, SkipValidation, field_validator, model_validator

from metacloak.config.adaptation import adapt_to_class, adapt_to_models, check_face_detector
from metacloak.config.base import CommandConfig, Overrides
from metacloak.config.fields import ClassName, Device, PathString, PathStrings, Precision
from metacloak.config.methods import DEFAULT_METHOD, METHODS
from metacloak.config.objectives import IDENTITY, OBJECTIVES, TRANSFORMS
from metacloak.config.presets import (
    DEFAULT_PRESET,
    PRESETS,
    PREVIOUS_PRESET_SETTINGS,
    VISIBILITY_FACTORS,
)
from metacloak.config.settings import Settings
from metacloak.errors import InputError
from metacloak.files import StrPath
from metacloak.imaging.discovery import ImageSources
from metacloak.imaging.reader import MIN_SIDE
from metacloak.registry import get_by_name


class ProtectOptions(TypedDict, total=False):
    """The keyword signature of `protect`, for type checkers. `ProtectConfig` documents each."""

    preset: str | None
    visibility: str | None
    class_name: str
    format: str | None
    quality: int | None
    max_size: int | None
    strip_metadata: bool
    recursive: bool
    overwrite: bool
    device: str
    model: StrPath | Sequence[StrPath] | None
    vae: StrPath | None
    face_model: StrPath | None
    face_detector: StrPath | None
    precision: str
    method: str
    reference: ImageSources | None
    radius: int | None
    colour_bound: float | None
    steps: int | None
    seed: int | None
    settings: Overrides


@dataclass(frozen=True)
class CloakConfig:
    """All that determines how a cloak is computed."""

    method: str
    preset: str
    model_names: tuple[str, ...]
    settings: Settings
    class_name: str
    max_size: int | None
    seed: int | None
    device: str
    precision: str

    def resolve_seed(self) -> int:
        """Return `seed`, or a new random seed if it is None."""
        return secrets.randbits(64) if self.seed is None else self.seed

    def describe_networks(self) -> list[str]:
        """Return the names of the networks that the objectives use."""
        settings = self.settings
        names = [
            f"{name} with {settings.vae}" if settings.vae else name for name in self.model_names
        ]
        return [*names, settings.face_model] if IDENTITY in settings.terms else names

    def get_cache_key_fields(self) -> list[object]:
        """Return all that a cloak depends on, except its images and its models.

        Output records and stage keys store a digest of this list's `repr`.
        """
        settings = self.settings
        plugin_versions = OBJECTIVES.get_versions(settings.terms)
        plugin_versions += TRANSFORMS.get_versions(settings.extra_transforms)
        values = settings.get_cache_key_fields()
        fields: list[object] = [values, plugin_versions, self.class_name, self.max_size, self.seed]
        if self.model_names and self.precision != "auto":
            fields.append(self.precision)
        return fields


class ProtectConfig(CommandConfig):
    """The keywords of `protect`. One that has the name of a `Settings` field overrides it."""

    preset: str = DEFAULT_PRESET
    """How much work to do. Without a GPU: instant (faces only) or laptop. With a GPU: quick,
    standard or strong. For research: paper."""
    visibility: Literal["low", "medium", "high"] | None = None
    """How visible the cloak is. A more visible cloak is stronger. Default: medium."""
    class_name: ClassName
    format: str | None = None
    """The output's file type: png (exact, large), jpeg or webp (smaller). Default: png."""
    quality: int | None = None
    """The JPEG or WebP quality, from 50 to 100. Default: 92."""
    max_size: int | None = Field(default=None, ge=MIN_SIDE)
    """Shrink each photo's long side to at most this many pixels before cloaking it."""
    strip_metadata: bool = False
    """Also remove the creator, copyright, credit and usage terms. Location and camera data are
    always removed."""
    recursive: bool = False
    """Include subdirectories, and mirror the tree in the output directory."""
    overwrite: bool = False
    """Replace cloaks in the output directory that were made with other settings."""
    device: Device
    model: PathStrings = ()
    """The model to protect against: sd15, sd21, sdxl, sd-vae, sdxl-vae, mini, a hub id, a
    directory or a .safetensors file. Several give one cloak against all of them.
    Default: the preset's."""
    vae: PathString | None = None
    """An autoencoder (VAE) instead of the model's own: an alias, a hub id or a path."""
    face_model: PathString | None = None
    """The face recognizer to protect against: an ONNX file's path or hub id. Default: sface."""
    face_detector: PathString | None = None
    """The face detector: a YuNet file's path or hub id, or haar. Default: yunet; for a
    miniature, haar."""
    precision: Precision
    method: str = DEFAULT_METHOD
    """The algorithm: MetaCloak, one of its ablations, or a baseline."""
    reference: SkipValidation[ImageSources | None] = None
    """Other clean photos of the subject, for the methods whose surrogates train on them."""
    radius: int | None = None
    """The largest change to a pixel, in grey levels: 11 means 11/255. Default: 11."""
    colour_bound: float | None = Field(default=None, gt=0)
    """Recolor within this fraction of the LUV range, such as 0.06, instead of adding noise."""
    steps: int | None = None
    """Optimization steps for each photo. The rest of the schedule scales with it."""
    seed: int | None = None
    """Makes the run repeatable. Keep it secret: it helps to remove the cloak. Default: random."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """Any other setting of the algorithm, such as look_ahead=2. Not scaled by `steps`."""

    @field_validator("radius", mode="before")
    @classmethod
    def _validate_radius_unit(cls, radius: object) -> object:
        _check_radius_unit(radius)
        return radius

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        _check_radius_unit(self.settings.get("radius"))
        _ = self.cloak
        return self

    @cached_property
    def cloak(self) -> CloakConfig:
        """The result of applying these keywords to the preset and the method."""
        return self.build_cloak_config(self.get_base_settings())

    def get_base_settings(self) -> Settings:
        """Return the settings of the method and the preset, before any other keyword."""
        preset, method_name = get_by_name("preset", self.preset, PRESETS), self.method.lower()
        method = METHODS.get_spec(method_name)
        if self.preset in ("instant", "laptop") and method_name != DEFAULT_METHOD:
            raise InputError(
                f"The preset {self.preset} has its own objectives, and takes no `method`."
            )
        if self.preset in ("quick", "strong") and not method.follows_preset:
            raise InputError(
                f"The preset {self.preset} applies only to MetaCloak and its ablations.",
                hint=f"Set the length of {method_name} with `steps`.",
            )
        return method.build_settings(preset.settings)

    def build_cloak_config(self, base_settings: Settings) -> CloakConfig:
        """Apply these keywords to `base_settings`, and raise `InputError` if they conflict."""
        settings = adapt_to_class(self._override_settings(base_settings), self.class_name)
        model_names = self._select_models() if settings.frame_terms else ()
        settings = adapt_to_models(settings, model_names)
        check_face_detector(settings)
        if not model_names and (self.model or settings.vae):
            raise InputError(
                f"The preset {self.preset} takes no `model` or `vae`.",
                hint="Choose the recognizer with `face_model`.",
            )
        if settings.vae and not (settings.needs_unet or self.model):
            model_names, settings = (settings.vae,), settings.apply_overrides({"vae": None})
        if self.reference is not None and not settings.reference:
            raise InputError(f"{self.method} trains on no other photos, and takes no `reference`.")
        return CloakConfig(
            method=self.method.lower(),
            preset=self.preset,
            model_names=model_names,
            settings=settings,
            class_name=self.class_name,
            max_size=self.max_size,
            seed=None if self.seed is None else self.seed % 2**64,
            device=self.device,
            precision=self.precision,
        )

    def build_previous_cloak_config(self) -> CloakConfig | None:
        """Return what these keywords resolved to in version 0.1.0, if that differs from `cloak`."""
        if self.preset not in PREVIOUS_PRESET_SETTINGS:
            return None
        method = METHODS[self.method.lower()]
        try:
            config = self.build_cloak_config(
                method.build_settings(PREVIOUS_PRESET_SETTINGS[self.preset])
            )
        except InputError:  # that version rejected these keywords
            return None
        return None if config == self.cloak else config

    def _override_settings(self, settings: Settings) -> Settings:
        if self.visibility:
            if self.radius is not None or self.colour_bound is not None:
                raise InputError("`visibility` cannot be combined with `radius` or `colour_bound`.")
            settings = settings.scale_amplitude(VISIBILITY_FACTORS[self.visibility])
        if self.steps is not None:
            settings = settings.scale_to_steps(self.steps)
        # `steps` is applied above, and `reference` has another meaning in `Settings`.
        shared_names = Settings.model_fields.keys() - {"steps", "reference"}
        overrides = self.model_dump(include=shared_names, exclude_none=True)
        settings = settings.apply_overrides(overrides | self.settings)
        if self.face_model is not None and IDENTITY not in settings.terms:
            raise InputError("`face_model` applies only where the identity objective is enabled.")
        if settings.colour_bound and self.radius is not None:
            raise InputError("A recoloring has no radius.", hint="Limit it with `colour_bound`.")
        if settings.format == "png":
            if self.quality is not None:
                raise InputError("`quality` applies to jpeg and webp, but `format` is png.")
            # An unused value must not change the cache key.
            return settings.apply_overrides({"quality": Settings.model_fields["quality"].default})
        return settings

    def _select_models(self) -> tuple[str, ...]:
        ensemble = METHODS[self.method.lower()].model_names
        names = tuple(dict.fromkeys(self.model)) or ensemble or (PRESETS[self.preset].model,)
        if ensemble and names == ("mini",):
            return "mini", "mini2"
        if ensemble and len(names) < 2:
            raise InputError(
                f"{self.method} on one model is aspl.", hint="Give `model` two or more, or omit it."
            )
        return names


def _check_radius_unit(radius: object) -> None:
    """Raise `InputError` if `radius` is a fraction of the pixel range, as papers give it."""
    text = "".join(str(radius).split())
    try:
        fraction = Fraction(text) if "/" in text else float(text)
    except ValueError, ZeroDivisionError:
        return  # the field's own validation rejects it
    if 0 < fraction < 1:
        grey_levels = max(round(255 * fraction), 1)
        shown_value = text if "/" in text else f"{fraction:.3g}"
        raise InputError(
            f"`radius` is in grey levels from 1 to 255, got {shown_value}.",
            hint=f"For {grey_levels}/255, give {grey_levels}.",
        )
