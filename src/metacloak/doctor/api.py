"""The public function `diagnose`. Importing this module imports no torch."""

import os

from metacloak.config.presets import DEFAULT_PRESET, PRESETS
from metacloak.doctor.results import Diagnosis
from metacloak.files import StrPath


def diagnose(
    model: StrPath | None = None, device: str = "auto", estimate: bool = True
) -> Diagnosis:
    """Report this machine's device, models and extras, and what each preset would take on it.

    It uses no network.

    Args:
        model: The model to estimate for. Default: each preset's own.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        estimate: Whether to time the device, and to estimate the presets.

    Raises:
        InputError: If `device` does not exist.
        ModelError: If `model` cannot be loaded, or if its configs are not on this machine.
    """
    from metacloak.doctor import inventory, recommendations
    from metacloak.doctor.system import inspect_system

    model_name = None if model is None else os.fspath(model)
    system, advice = inspect_system(device)
    models, extras, presets = inventory.list_model_statuses(), inventory.list_extras(), []
    if estimate:
        from metacloak.doctor.estimates import estimate_presets

        presets = estimate_presets(model_name, system)
    advice += recommendations.advise_on_presets(presets, model_name)
    for status in models:
        if status.name == (model_name or PRESETS[DEFAULT_PRESET].model):
            advice += recommendations.advise_on_download(status, system)
    advice += recommendations.advise_on_extras(extras)
    return Diagnosis(system, models, extras, presets, advice)
