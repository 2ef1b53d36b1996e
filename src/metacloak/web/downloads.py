"""Describe the weights that a command downloads on its first run."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from metacloak.config.adaptation import is_miniature
from metacloak.config.objectives import IDENTITY
from metacloak.doctor import ModelStatus
from metacloak.formatting import format_size
from metacloak.protection.config import CloakConfig

_FACE_MODEL_LABELS = {
    "sface": "the face recognizer SFace (about 40 MB)",
    "yunet": "the face detector YuNet (under 1 MB)",
}


def list_face_models(config: CloakConfig) -> list[str]:
    """Return the recognizer and the detector that `config` loads, except bundled ones."""
    settings, names = config.settings, []
    if IDENTITY in settings.terms:
        names.append(settings.face_model)
    if settings.detects_faces:
        is_bundled = not names and all(map(is_miniature, config.model_names))
        names.append(settings.face_detector or ("haar" if is_bundled else "yunet"))
    return [name for name in names if name != "haar"]


def describe_downloads(config: CloakConfig, statuses: Mapping[str, ModelStatus]) -> str | None:
    """Return a sentence that names the downloads of `protect`, or None if there are none.

    Args:
        config: The models and the settings.
        statuses: `Diagnosis.models`, by name.
    """
    settings, labels = config.settings, []
    model_names = list(config.model_names)
    if settings.vae:
        model_names = [*model_names, settings.vae] if settings.needs_unet else [settings.vae]
    for name in model_names:
        status = statuses.get(name)
        if _is_local(name) or (status and status.state == "cached"):
            continue
        if not settings.needs_unet and name != settings.vae and not name.endswith("-vae"):
            labels.append(f"the VAE of {name}")
        elif status and status.download_bytes:
            labels.append(f"{name} (about {format_size(status.download_bytes)})")
        else:
            labels.append(name)
    return _format_note([*labels, *_label_remote_models(list_face_models(config))])


def describe_model_downloads(model_names: Iterable[str]) -> str | None:
    """Return a sentence that names those of `model_names` that are not local, or None."""
    return _format_note(_label_remote_models(model_names))


def _label_remote_models(names: Iterable[str]) -> list[str]:
    return [_FACE_MODEL_LABELS.get(name, name) for name in names if not _is_local(name)]


def _format_note(labels: list[str]) -> str | None:
    if not labels:
        return None
    listing = f"{', '.join(labels[:-1])} and {labels[-1]}" if len(labels) > 1 else labels[0]
    return f"The first run downloads {listing}, unless already cached."


def _is_local(name: str) -> bool:
    return is_miniature(name) or Path(name).expanduser().exists()
