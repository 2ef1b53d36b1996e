"""The number and the work of each kind of step in a protection run and in a victim's training.

A `Workload` is in TFLOP as if the model had the size of Stable Diffusion 1.5, so that the work of
runs on different models is comparable.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from metacloak.cloak.schedule import (
    CANDIDATE_TIMESTEP_COUNT,
    count_objective_steps,
    count_work_units,
    split_into_groups,
)
from metacloak.config.settings import Settings
from metacloak.config.victims import VictimConfig
from metacloak.cost.model_info import get_published_info
from metacloak.cost.pass_costs import FACE_GRADIENT, ModelCost, PassCost
from metacloak.progress import Workload, WorkUnit

Workloads = dict[WorkUnit, Workload]

REFERENCE_MODEL = "sd15"
_FACE_GRADIENT_TFLOP = 0.008
"""The encoder work that takes as long on a CPU. A recognizer has fewer FLOPs, at a lower rate."""


class StepGroup(NamedTuple):
    """The steps of one kind in a run, and the work of all of them."""

    step_count: int
    total_cost: PassCost


def count_protection_steps(
    view_counts: Sequence[int], settings: Settings, model: ModelCost
) -> dict[WorkUnit, StepGroup]:
    """Return the steps on one `model`, for images that have `view_counts` views in a step."""
    counts = count_work_units(view_counts, settings)
    first_objective = next(iter(settings.frame_terms), None)
    search = PassCost()
    if first_objective:
        search = model.count_gradients(first_objective, CANDIDATE_TIMESTEP_COUNT)
    gradients = PassCost()
    for name in settings.frame_terms:
        repeat_count = count_objective_steps(settings, name) * settings.surrogates_per_round
        for group in split_into_groups(view_counts):
            gradients += model.count_gradients(name, sum(group)) * repeat_count
    training = model.count_training_step(settings.training) * counts["training step"]
    return {
        "training step": StepGroup(
            counts["training step"], training + _count_snapshot_copies(settings, model)
        ),
        "search": StepGroup(counts["search"], search * counts["search"]),
        "image step": StepGroup(counts["image step"], gradients),
    }


def count_face_steps(face_count: int, settings: Settings) -> PassCost:
    """Return the work of the identity objective on `face_count` faces."""
    return FACE_GRADIENT * (face_count * count_work_units([1], settings)["face step"])


def get_protection_workloads(
    view_counts: Sequence[int],
    settings: Settings,
    model_count: int = 1,
    face_count: int = 0,
    class_batch_count: int = 0,
) -> Workloads:
    """Return the workloads of one optimization.

    Args:
        view_counts: For each image, the number of views in a step.
        settings: The algorithm's settings.
        model_count: The number of diffusion models.
        face_count: The number of faces in all images.
        class_batch_count: The number of batches of class images that are not cached.
    """
    model = get_published_info(REFERENCE_MODEL).cost
    workloads: Workloads = {
        unit: Workload(model_count * step_count, _get_teraflops(cost) / max(step_count, 1))
        for unit, (step_count, cost) in count_protection_steps(view_counts, settings, model).items()
    }
    face_step_cost = face_count * _FACE_GRADIENT_TFLOP / len(split_into_groups(view_counts))
    face_step_count = count_work_units(view_counts, settings)["face step"]
    class_image = model.count_sampling(settings.training.sampling_steps)
    workloads["face step"] = Workload(face_step_count, face_step_cost)
    workloads["class image"] = Workload(class_batch_count, _get_teraflops(class_image))
    return workloads


def get_victim_workloads(
    victim: VictimConfig,
    prompt_count: int,
    *,
    trains: bool = True,
    batch_size: int = 1,
    class_batch_count: int = 0,
    class_batch_size: int = 1,
) -> Workloads:
    """Return the workloads of fine-tuning `victim`, if it `trains`, and of sampling it.

    Args:
        victim: The training and sampling settings.
        prompt_count: The number of prompts to sample.
        trains: False for the untrained baseline.
        batch_size: The images that are sampled together.
        class_batch_count: The number of batches of class images that are not cached.
        class_batch_size: The images in each of those.
    """
    model, training = get_published_info(REFERENCE_MODEL).cost, victim.training
    batch_count = math.ceil(victim.pictures / batch_size)
    sampling = model.count_sampling(victim.sampling_steps, victim.pictures)
    batch_cost = _get_teraflops(sampling) / batch_count
    workloads: Workloads = {"sampling batch": Workload(prompt_count * batch_count, batch_cost)}
    if trains:
        class_batch = model.count_sampling(training.sampling_steps, class_batch_size)
        step = model.count_training_step(training)
        workloads["class image"] = Workload(class_batch_count, _get_teraflops(class_batch))
        workloads["training step"] = Workload(victim.steps, _get_teraflops(step))
    return workloads


def compute_total_cost(workloads: Mapping[WorkUnit, Workload]) -> float:
    """Return the sum of `workloads` in TFLOP."""
    return sum(count * cost for count, cost in workloads.values())


def _get_teraflops(cost: PassCost) -> float:
    return cost.flops / 1e12


def _count_snapshot_copies(settings: Settings, model: ModelCost) -> PassCost:
    """Return the copies of fully trained surrogates, which are stored on the host."""
    if not (settings.trains_fully and settings.snapshot_count):
        return PassCost()
    copies_per_surrogate = 3 if settings.look_ahead else 2  # load, undo the look-ahead, save
    copy_count = settings.round_count * settings.surrogates_per_round * copies_per_surrogate
    return PassCost(copied_bytes=copy_count * model.count_snapshot_bytes(settings.training))
