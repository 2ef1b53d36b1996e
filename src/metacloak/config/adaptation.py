"""Adapt the identity objective of a preset to the subject's class and to the models."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from metacloak.config.objectives import IDENTITY, PORTRAIT_IDENTITY
from metacloak.config.settings import Settings
from metacloak.config.subject_class import is_person
from metacloak.errors import InputError

MINIATURE_ALIASES = "mini", "mini2"


def is_miniature(model_name: str) -> bool:
    """Return whether `model_name` is a bundled miniature, or a directory that declares one."""
    if model_name in MINIATURE_ALIASES:
        return True
    with suppress(OSError, ValueError, KeyError, TypeError):  # loading reports a damaged file
        metadata_path = Path(model_name).expanduser() / "metacloak.json"
        return bool(json.loads(metadata_path.read_bytes())["miniature"])
    return False


def adapt_to_class(settings: Settings, class_name: str) -> Settings:
    """Return `settings` without an identity objective if `class_name` is not a person."""
    names = settings.terms.keys() & {IDENTITY, PORTRAIT_IDENTITY}
    if not names or is_person(class_name):
        return settings
    if not settings.frame_terms:
        raise InputError(
            f"The preset instant changes only human faces, and the class name is {class_name!r}.",
            hint="Use the class name person, or the preset laptop.",
        )
    overrides: dict[str, object] = {f"objectives.{name}.weight": 0 for name in names}
    if not settings.upload.head_crops:  # nothing else needs the face detector
        overrides["upload.zoom"] = False
    return settings.apply_overrides(overrides)


def adapt_to_models(settings: Settings, model_names: Sequence[str]) -> Settings:
    """Return `settings` with the miniature's identity objective if every model is a miniature.

    That objective has no pattern of its own, so `face_level` is added to `budget.level`.
    Settings that name a `face_model` are unchanged.
    """
    names_face_model = settings.face_model != Settings.model_fields["face_model"].default
    are_miniatures = model_names and all(map(is_miniature, model_names))
    if IDENTITY not in settings.terms or names_face_model or not are_miniatures:
        return settings
    term = settings.objectives.get(PORTRAIT_IDENTITY, settings.terms[IDENTITY])
    objectives = {name: value for name, value in settings.objectives.items() if name != IDENTITY}
    level = min(math.hypot(settings.budget.level, settings.face_level), 1)
    settings = settings.apply_overrides({"budget.level": round(level, 3)})
    return settings.parse(
        settings.model_dump() | {"objectives": objectives | {PORTRAIT_IDENTITY: term}}
    )


def check_face_detector(settings: Settings) -> None:
    """Raise `InputError` if the identity objective is enabled with a detector without landmarks."""
    if IDENTITY in settings.terms and settings.face_detector == "haar":
        raise InputError(
            "The identity objective needs landmarks, which the face detector haar does not give.",
            hint="Use YuNet, or disable it with `settings.objectives.identity.weight=0`.",
        )
