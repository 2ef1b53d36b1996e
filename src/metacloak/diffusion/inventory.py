"""List the models in the local hub cache. This makes no network request."""

from contextlib import suppress

from metacloak.diffusion.model_directory import check_architecture, list_networks
from metacloak.diffusion.model_files import find_missing_weights
from metacloak.hub import list_cached_repositories, list_snapshots


def list_cached_models() -> dict[str, bool]:
    """Return the hub id of each supported model in the cache, and whether it is complete."""
    models: dict[str, bool] = {}
    for repository in list_cached_repositories():
        for directory in list_snapshots(repository):
            with suppress(OSError, ValueError):  # an unsupported kind of model
                check_architecture(directory)
                is_complete = not find_missing_weights(directory, list_networks(directory))
                models[repository] = is_complete or models.get(repository, False)
    return models
