"""SimAC's search for the timesteps at which the image gradient is large."""

from typing import Any

import torch

from metacloak.cloak.augmentation import sample_view_batch
from metacloak.cloak.batch import PerturbationBatch
from metacloak.cloak.schedule import CANDIDATE_TIMESTEP_COUNT
from metacloak.cloak.surrogate_pool import SurrogatePool

TIMESTEP_EXCLUSION_RADIUS = 20
MIN_TIMESTEP_COUNT = 100


def prune_timesteps(
    pool: SurrogatePool, batch: PerturbationBatch[Any], image_index: int, generator: torch.Generator
) -> None:
    """Sample a few of `pool.timesteps`, and remove those near the one with the least gradient.

    The gradients are those of the image at `image_index` in `batch`, drawn with `generator`.
    """
    timesteps = pool.timesteps
    if len(timesteps) <= MIN_TIMESTEP_COUNT:
        return
    order = torch.randperm(len(timesteps), generator=generator)
    candidates = timesteps[order[:CANDIDATE_TIMESTEP_COUNT]]
    noise_seed = int(torch.randint(2**62, (), generator=generator))
    objective = next(iter(pool.gradients.values()))
    images, references = sample_view_batch(
        batch, [image_index], pool.model, objective.spec, generator
    )
    norms = []
    for timestep in candidates.split(1):
        noise_generator = torch.Generator().manual_seed(noise_seed)
        text = pool.embed_subject_prompt()
        norms.append(objective(images, references, text, noise_generator, timestep).abs().sum())
    weakest = candidates[int(torch.stack(norms).argmin())]
    pool.timesteps = timesteps[(timesteps - weakest).abs() > TIMESTEP_EXCLUSION_RADIUS]
