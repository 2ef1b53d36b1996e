"""List the cached models and the installed extras, without a request and without importing them."""

from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from metacloak.diffusion.architectures import DOWNLOAD_BYTES
from metacloak.diffusion.inventory import list_cached_models
from metacloak.diffusion.model_files import ALIASES
from metacloak.doctor.results import ModelStatus, OptionalDependency

_EXTRA_PURPOSES = {
    "adam8bit": "8-bit Adam for victims",
    "bench": "benchmark plots",
    "faces": "the face metrics",
    "heic": "HEIC photos",
    "quality": "CLIP-IQA, BRISQUE and LPIPS",
    "ray": "several GPUs or machines",
    "web": "the web page",
}


def list_model_statuses() -> list[ModelStatus]:
    """Return the status of each alias, and then of each other supported model in the cache."""
    is_complete = list_cached_models()
    unaliased = {name: name for name in is_complete if name not in ALIASES.values()}
    statuses = []
    for name, repository in (ALIASES | unaliased).items():
        if Path(repository).is_absolute():
            statuses.append(ModelStatus(name, "bundled", None))
        elif repository not in is_complete:
            statuses.append(ModelStatus(name, "absent", DOWNLOAD_BYTES.get(name)))
        elif is_complete[repository]:
            statuses.append(ModelStatus(name, "cached", None))
        else:
            statuses.append(ModelStatus(name, "incomplete", DOWNLOAD_BYTES.get(name)))
    return statuses


def list_extras() -> list[OptionalDependency]:
    """Return each extra of the installed package except `dev`, with its unmet requirements."""
    package = metadata.distribution("metacloak")
    requirements = [Requirement(line) for line in package.requires or []]
    extras = []
    for name in package.metadata.get_all("Provides-Extra", []):
        if name == "dev":
            continue
        missing = [
            f"{requirement.name}{requirement.specifier}"
            for requirement in requirements
            if _belongs_to_extra(requirement, name) and not _is_installed(requirement)
        ]
        extras.append(
            OptionalDependency(name, _EXTRA_PURPOSES.get(name, f"the extra {name}"), missing)
        )
    return extras


def _belongs_to_extra(requirement: Requirement, extra: str) -> bool:
    return requirement.marker is not None and requirement.marker.evaluate({"extra": extra})


def _is_installed(requirement: Requirement) -> bool:
    versions = (package.version for package in metadata.distributions(name=requirement.name))
    return any(requirement.specifier.contains(version, prereleases=True) for version in versions)
