"""Warnings about a job's inputs and settings."""

from collections.abc import Iterable, Iterator

from metacloak.config.objectives import IDENTITY
from metacloak.config.settings import Settings
from metacloak.config.subject_class import is_person
from metacloak.protection.inputs import PlannedImage, ProtectionJob

MINIATURE_WARNING = (
    "This cloak was made for the miniature, a toy model for demonstrations and tests. "
    "It protects against nothing real."
)
UNPROTECTED_IMAGES_WARNING = (
    "Unprotected photos of the same subject undo much of the protection, even one in four. "
    "Post only protected ones."
)
_MIN_FACE_STEPS = 5
"""A face's perturbation moves a tenth of the radius in an undecayed step."""
_MIN_BUDGET_LEVEL = 0.2


def list_job_warnings(job: ProtectionJob, items_to_cloak: Iterable[PlannedImage]) -> list[str]:
    """Return the warnings about `job`, of whose inputs `items_to_cloak` get a new cloak."""
    config, settings = job.config, job.config.settings
    warnings = [notice for item in job.items for notice in item.image.notices]
    warnings += _describe_duplicates(job.items)
    warnings += list_settings_warnings(settings)
    if IDENTITY in settings.objectives and not is_person(config.class_name):
        warnings.append(
            f"The class name {config.class_name!r} is not known as a person, so faces "
            "are not cloaked. For a human subject, use the class name person."
        )
    if settings.reference and not job.references:
        warnings.append(
            f"{config.method} trains on other clean photos of the subject. With no "
            "`reference`, it uses the originals."
        )
    for item in items_to_cloak:
        if item.image.is_cloaked:
            warnings.append(
                f"{item.image.name} was cloaked already, with other or unknown settings. The "
                "radius is measured from that file, not from its original."
            )
    return warnings


def list_settings_warnings(settings: Settings) -> list[str]:
    """Return a warning for each of the values in `settings` that leave the cloak too faint."""
    warnings = []
    if not _has_enough_steps(settings):
        warnings.append("So few steps leave the cloak far below its radius: expect no protection.")
    if min(settings.budget.level, 3 * settings.budget.grain) < _MIN_BUDGET_LEVEL:
        warnings.append("This budget leaves the cloak far below its radius: expect no protection.")
    return warnings


def _describe_duplicates(items: Iterable[PlannedImage]) -> Iterator[str]:
    first_items: dict[str, PlannedImage] = {}
    for item in items:
        first_item = first_items.setdefault(item.pixel_digest, item)
        if first_item is not item:
            yield (
                f"{item.image.name} is a duplicate of {first_item.image.name}: it has the same "
                "pixels, so both get the same cloak."
            )


def _has_enough_steps(settings: Settings) -> bool:
    """Return whether the steps, all in one direction, would bring each part near the radius."""
    radius = 255 * settings.colour_bound or settings.radius
    effective_step_count = settings.steps * (1 - settings.step_decay / 2)
    if settings.frame_terms:
        interval = min(term.interval for term in settings.frame_terms.values())
        if effective_step_count / interval * settings.step_size < radius:
            return False
    identity_term = settings.terms.get(IDENTITY)
    return not identity_term or effective_step_count / identity_term.interval >= _MIN_FACE_STEPS
