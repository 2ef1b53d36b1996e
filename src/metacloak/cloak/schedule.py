"""How often a run does each kind of step, and on which images."""

import math
from collections.abc import Sequence

from metacloak.config.objectives import IDENTITY
from metacloak.config.settings import Settings
from metacloak.progress import WorkUnit

CANDIDATE_TIMESTEP_COUNT = 5
"""Timesteps that one iteration of the timestep search compares."""
MAX_VIEW_COUNT = 16
"""Views on the device at a time, so that its memory does not grow with the number of faces."""
MAX_GROUP_SIZE = 8
"""Images on the device at a time, so that its memory does not grow with the number of images."""
_MAX_SINGLE_VIEW_ASPECT = 1.5


def split_into_groups[T](items: Sequence[T]) -> list[Sequence[T]]:
    """Split `items`, one for each image, into the fewest groups within `MAX_GROUP_SIZE`."""
    group_count = math.ceil(len(items) / MAX_GROUP_SIZE)
    return [items[start::group_count] for start in range(group_count)]


def count_views(frame_size: Sequence[int], head_count: int, settings: Settings) -> int:
    """Return an image's views in one step, so that each region is sampled about every other step.

    Args:
        frame_size: The image's two sides at the trainer's scale, in any order.
        head_count: The number of its head regions.
        settings: The algorithm's settings.
    """
    view_count = head_count // 2 + 1
    if "shift" in settings.terms:  # its few steps must each cover most of the image
        view_count += math.ceil(max(frame_size) / min(frame_size) - _MAX_SINGLE_VIEW_ASPECT)
    return view_count * settings.transform_samples


def get_step_size(settings: Settings, step: int) -> float:
    """Return alpha of `settings`, in grey levels, at the step with index `step`."""
    return settings.step_size * (1 - settings.step_decay * step / settings.steps)


def list_active_objectives(settings: Settings, step: int) -> list[str]:
    """Return the objectives in `settings.frame_terms` that are evaluated at `step`."""
    return [name for name, term in settings.frame_terms.items() if step % term.interval == 0]


def count_objective_steps(settings: Settings, name: str) -> int:
    """Return the number of steps at which `settings` evaluate the objective `name`."""
    term = settings.terms.get(name)
    return math.ceil(settings.steps / term.interval) if term else 0


def count_work_units(
    view_counts: Sequence[int], settings: Settings, model_count: int = 1
) -> dict[WorkUnit, int]:
    """Return the number of steps of each kind in a run.

    Args:
        view_counts: For each image, its views in one step.
        settings: The algorithm's settings.
        model_count: The size of the ensemble.
    """
    group_count = len(split_into_groups(view_counts))
    round_steps = settings.surrogates_per_round * (settings.look_ahead + settings.surrogate_steps)
    intervals = [term.interval for term in settings.frame_terms.values()]
    image_steps = {step for interval in intervals for step in range(0, settings.steps, interval)}
    return {
        "training step": model_count * (settings.pool_steps + settings.round_count * round_steps),
        "search": model_count * settings.timestep_search,
        "image step": model_count * len(image_steps) * group_count,
        "face step": count_objective_steps(settings, IDENTITY) * group_count,
    }


def count_gradients(view_counts: Sequence[int], settings: Settings, name: str) -> int:
    """Return the number of image gradients of the objective `name` on one model.

    `view_counts` and `settings` are as for `count_work_units`.
    """
    return count_objective_steps(settings, name) * settings.surrogates_per_round * sum(view_counts)
