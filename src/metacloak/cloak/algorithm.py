"""Algorithm 1 of the paper. Every other method is this loop with other settings."""

from collections.abc import Generator, Sequence
from itertools import batched, product
from typing import Any

import torch
from torch import Tensor

from metacloak.cloak.augmentation import (
    count_views_per_step,
    make_static_view_sampler,
    make_view_sampler,
    sample_view_batch,
)
from metacloak.cloak.batch import PerturbationBatch
from metacloak.cloak.batch_cache import BatchCache
from metacloak.cloak.cursor import OperationCursor
from metacloak.cloak.ensemble import EnsembleAverage
from metacloak.cloak.face_perturbation import FacePerturbation
from metacloak.cloak.identity import IdentityObjective
from metacloak.cloak.objectives import ObjectiveGradient
from metacloak.cloak.pattern import copy_tensors, list_state_tensors
from metacloak.cloak.perturbation import Perturbation
from metacloak.cloak.schedule import MAX_VIEW_COUNT, get_step_size, list_active_objectives
from metacloak.cloak.surrogate_pool import StateDict, SurrogatePool
from metacloak.cloak.timestep_search import prune_timesteps
from metacloak.config.objectives import IDENTITY
from metacloak.config.settings import Settings
from metacloak.diffusion.trainer import ImageSampler
from metacloak.progress import Progress, ProgressTracker


class CloakOptimizer:
    """Optimizes `perturbations` in place. Run `initialize_pools`, then `optimize_perturbations`.

    `state_dict` is consistent at every event. After `load_state_dict`, the same two calls skip
    the completed operations and give the pixels of an uninterrupted run.
    """

    def __init__(
        self,
        pools: Sequence[SurrogatePool],
        perturbations: Sequence[Perturbation],
        settings: Settings,
        generator: torch.Generator,
        progress: ProgressTracker,
        *,
        reference_images: Sequence[Tensor] = (),
        protected_images: Sequence[Tensor] = (),
        identity_objective: IdentityObjective | None = None,
    ) -> None:
        """Create the optimizer.

        Args:
            pools: The surrogates of each model.
            perturbations: One for each image.
            settings: The algorithm's settings.
            generator: The source of all randomness. `pools` share it.
            progress: Counts the steps.
            reference_images: Other clean images of the subject, for `settings.reference`.
            protected_images: Finished images of the subject. Surrogates train on them too.
            identity_objective: Updates the face perturbations, if that objective is enabled.
        """
        self.pools, self.perturbations = pools, perturbations
        self._settings, self._generator, self._progress = settings, generator, progress
        self._reference_images, self._protected_images = reference_images, protected_images
        self._identity_objective = identity_objective
        self._batches = BatchCache(perturbations)
        self._ensemble = EnsembleAverage(perturbations, len(pools))
        self._cursor = OperationCursor()
        if settings.random_start:
            amplitude = min(settings.random_start, settings.radius)
            for perturbation in perturbations:
                perturbation.initialize_uniform(amplitude, generator)

    def initialize_pools(self) -> Generator[Progress]:
        """Line 3: train the m-th of M surrogates for floor(m N / M) steps on clean images."""
        settings = self._settings
        for pool in self.pools:
            samplers, completed_steps = self._make_clean_samplers(pool), 0
            for m in range(1, settings.surrogates + 1):
                step_count = m * settings.pool_steps // settings.surrogates
                yield from self._train_surrogate(pool, samplers, step_count - completed_steps)
                if settings.snapshot_count:
                    self._cursor.call(pool.append_snapshot)
                completed_steps = step_count
            for index in self._cursor.iterate(range(settings.timestep_search)):
                perturbation = self.perturbations[index % len(self.perturbations)]
                batch, image_index = self._batches.load_containing(perturbation, pool.model.device)
                prune_timesteps(pool, batch, image_index, self._generator)
                yield self._progress.advance("search")

    def optimize_perturbations(self) -> Generator[Progress]:
        """Lines 4 to 19: run the rounds. The updates from several models are averaged."""
        settings, is_ensemble = self._settings, len(self.pools) > 1
        for steps in batched(range(settings.steps), settings.steps_per_round, strict=False):
            if is_ensemble:
                self._batches.store()
                self._cursor.call(self._ensemble.start_round)
            for pool in self.pools:
                yield from self._look_ahead(pool)  # equation 6
                yield from self._update_perturbations(pool, steps)  # equations 7, 9 and 10
                if is_ensemble:
                    self._batches.unload()
                    self._cursor.call(self._ensemble.accumulate, pool is self.pools[-1])
            for pool in self.pools:
                yield from self._update_surrogates(pool)  # equation 8
            yield from self._update_faces(steps)
        self._batches.unload()

    def state_dict(self) -> StateDict:
        """Return all that changes during a run. Checkpoints store these keys."""
        for pool in self.pools:
            pool.model.gradient_runner.check_finite()
        self._batches.store()
        state = {
            "completed_operations": [torch.tensor(self._cursor.completed_count)],
            "cloaks": list_state_tensors(self.perturbations),
            **self._ensemble.state_dict(),
            "faces": list_state_tensors(_list_faces(self.perturbations)),
        }
        for index, pool in enumerate(self.pools):
            state |= {f"{index}/{name}": tensors for name, tensors in pool.state_dict().items()}
        return state | {"generator": [self._generator.get_state()]}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore `state`, which came from an optimizer with the same arguments."""
        self._batches.unload()
        self._cursor = OperationCursor(int(state["completed_operations"][0]))
        copy_tensors(list_state_tensors(self.perturbations), state["cloaks"])
        copy_tensors(list_state_tensors(_list_faces(self.perturbations)), state.get("faces", []))
        self._ensemble.load_state_dict(state)
        for index, pool in enumerate(self.pools):
            prefix = f"{index}/"
            names = [name for name in state if name.startswith(prefix)]
            pool.load_state_dict({name.removeprefix(prefix): state[name] for name in names})
        self._generator.set_state(state["generator"][0])

    def _look_ahead(self, pool: SurrogatePool) -> Generator[Progress]:
        """Equation 6: sample the round's surrogates, and train a copy of each for K steps."""
        settings = self._settings
        if not settings.snapshot_count:
            return
        if settings.reference:
            samplers = self._make_clean_samplers(pool)
        else:
            samplers = self._make_protected_samplers(pool)
        self._cursor.call(pool.sample_surrogates)
        for index in range(settings.surrogates_per_round):
            self._cursor.call(pool.load_surrogate, index)
            yield from self._train_surrogate(pool, samplers, settings.look_ahead)
            if settings.surrogates_per_round > 1:
                self._cursor.call(pool.store_look_ahead)

    def _update_perturbations(
        self, pool: SurrogatePool, steps: Sequence[int]
    ) -> Generator[Progress]:
        """Run `steps` on one group of images at a time, which bounds device memory."""
        active_steps = [step for step in steps if list_active_objectives(self._settings, step)]
        for group, step in self._cursor.iterate(product(self._batches.groups, active_steps)):
            self._take_pgd_step(pool, self._batches.load(group, pool.model.device), step)
            if step == active_steps[-1]:  # the only point at which the host waits for the device
                pool.model.gradient_runner.check_finite()
            yield self._progress.advance("image step")

    def _take_pgd_step(self, pool: SurrogatePool, batch: PerturbationBatch[Any], step: int) -> None:
        """Equation 7: ascend the weighted sum of the objectives' normalized gradients."""
        settings, direction = self._settings, torch.zeros_like(batch.delta)
        for name in list_active_objectives(settings, step):
            self._accumulate_gradients(pool, batch, pool.gradients[name])
            direction.add_(
                batch.take_gradient(batch.chroma_weights), alpha=settings.terms[name].weight
            )
        batch.apply_pgd_step(direction, get_step_size(settings, step))

    def _accumulate_gradients(
        self, pool: SurrogatePool, batch: PerturbationBatch[Any], objective: ObjectiveGradient
    ) -> None:
        """Equation 10: sum the gradient over the round's surrogates and the sampled transforms."""
        view_counts = enumerate(map(count_views_per_step, batch.perturbations))
        image_indices = [index for index, count in view_counts for _ in range(count)]
        for _ in pool.iter_look_aheads():
            for indices in batched(image_indices, MAX_VIEW_COUNT, strict=False):
                images, references = sample_view_batch(
                    batch, indices, pool.model, objective.spec, self._generator
                )
                text = pool.embed_subject_prompt()
                images.backward(
                    objective(images, references, text, self._generator, pool.timesteps)
                )

    def _update_surrogates(self, pool: SurrogatePool) -> Generator[Progress]:
        """Equation 8: undo the look-ahead, and train the round's surrogates on the new images."""
        settings = self._settings
        if not settings.surrogate_steps:
            return
        samplers = self._make_protected_samplers(pool)
        for index in range(settings.surrogates_per_round):
            if settings.snapshot_count:
                self._cursor.call(pool.load_surrogate, index)
            yield from self._train_surrogate(pool, samplers, settings.surrogate_steps)
            if settings.snapshot_count:
                self._cursor.call(pool.save_surrogate, index)

    def _update_faces(self, steps: Sequence[int]) -> Generator[Progress]:
        """Run `steps` of the identity objective, which changes only the face perturbations."""
        if not self._identity_objective:
            return
        interval = self._settings.terms[IDENTITY].interval
        active_steps = [step for step in steps if step % interval == 0]
        for group, step in self._cursor.iterate(product(self._batches.groups, active_steps)):
            self._identity_objective.update_faces(_list_faces(group), step, self._generator)
            yield self._progress.advance("face step")
        self._batches.load_faces()

    def _train_surrogate(
        self, pool: SurrogatePool, samplers: Sequence[ImageSampler], step_count: int
    ) -> Generator[Progress]:
        for _ in self._cursor.iterate(range(step_count)):
            pool.train_surrogate(samplers)
            yield self._progress.advance("training step")

    def _make_clean_samplers(self, pool: SurrogatePool) -> list[ImageSampler]:
        if self._reference_images:
            return self._make_static_samplers(pool, self._reference_images)
        return [
            make_view_sampler(self._batches, item, pool.model, clean=True)
            for item in self.perturbations
        ]

    def _make_protected_samplers(self, pool: SurrogatePool) -> list[ImageSampler]:
        samplers = [
            make_view_sampler(self._batches, item, pool.model) for item in self.perturbations
        ]
        return samplers + self._make_static_samplers(pool, self._protected_images)

    def _make_static_samplers(
        self, pool: SurrogatePool, images: Sequence[Tensor]
    ) -> list[ImageSampler]:
        return [make_static_view_sampler(image, pool.model, self._settings) for image in images]


def _list_faces(perturbations: Sequence[Perturbation]) -> list[FacePerturbation]:
    return [face for perturbation in perturbations for face in perturbation.face_perturbations]
