"""The surrogates of one model, stored as snapshots of a single resident copy."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Generator, Tensor

from metacloak.cloak.objectives import ObjectiveGradient
from metacloak.config.settings import Settings
from metacloak.diffusion.autoencoder import Autoencoder
from metacloak.diffusion.merged_lora import MergedLora
from metacloak.diffusion.model import LatentDiffusionModel
from metacloak.diffusion.prompts import make_subject_prompt
from metacloak.diffusion.trainer import ImageSampler, Snapshot, Trainer

StateDict = dict[str, list[Tensor]]


class SurrogatePool:
    """Holds no snapshot if there is one surrogate and no look-ahead: it is the resident model."""

    def __init__(
        self,
        model: Autoencoder,
        settings: Settings,
        class_name: str,
        class_moments: Sequence[Tensor],
        generator: Generator,
    ) -> None:
        """Create an empty pool.

        Args:
            model: The pretrained model. It is trained in place.
            settings: The algorithm's settings.
            class_name: The subject's class, for the prompts.
            class_moments: The encoded class images, for prior preservation.
            generator: The source of randomness.
        """
        self.model = model
        self.gradients = {
            name: ObjectiveGradient(model, name, settings.target) for name in settings.frame_terms
        }
        self.timesteps = torch.empty(0)
        if isinstance(model, LatentDiffusionModel):
            self.timesteps = model.timesteps
        self.snapshots: list[Snapshot] = []
        self._look_aheads: list[Snapshot] = []
        self._settings, self._generator = settings, generator
        self._sampled_indices = torch.zeros(1, dtype=torch.long)
        self._trainer: Trainer | None = None
        self._subject_embedding = torch.empty(1, 0, 0, device=model.device)
        if settings.trains_surrogates:
            assert isinstance(model, LatentDiffusionModel)
            self._trainer = Trainer(model, settings.training, class_name, class_moments, generator)
            self._merged_lora = MergedLora(model.unet)
        elif isinstance(model, LatentDiffusionModel):
            prompt = settings.prompt or make_subject_prompt(class_name)
            self._subject_embedding = model.embed_prompts([prompt])

    @property
    def trainer(self) -> Trainer:
        assert self._trainer is not None
        return self._trainer

    def embed_subject_prompt(self) -> Tensor:
        """Return the subject prompt's embedding under the resident surrogate."""
        return self._trainer.embed_subject_prompt() if self._trainer else self._subject_embedding

    def train_surrogate(self, samplers: Sequence[ImageSampler]) -> None:
        """Train the resident surrogate for one step, on images from `samplers`."""
        self.trainer.step(samplers, self._generator)
        self._merged_lora.invalidate()

    def append_snapshot(self) -> None:
        """Add the resident model to the pool."""
        self.snapshots.append(self.trainer.take_snapshot())

    def sample_surrogates(self) -> None:
        """Line 5: choose the round's surrogates."""
        order = torch.randperm(len(self.snapshots), generator=self._generator)
        self._sampled_indices = order[: self._settings.surrogates_per_round]
        self._look_aheads = []

    def load_surrogate(self, index: int) -> None:
        """Make the round's surrogate `index` resident, which undoes any look-ahead."""
        self._restore_snapshot(self.snapshots[self._sampled_indices[index]])

    def save_surrogate(self, index: int) -> None:
        """Replace the round's surrogate `index` with the resident model."""
        self.snapshots[self._sampled_indices[index]] = self.trainer.take_snapshot()

    def store_look_ahead(self) -> None:
        """Keep the resident model for `iter_look_aheads`."""
        self._look_aheads.append(self.trainer.take_snapshot())

    def iter_look_aheads(self) -> Iterator[None]:
        """Make each stored look-ahead resident in turn. If there is none, yield once.

        The resident LoRA is merged during each iteration, so it must not be trained there.
        """
        for snapshot in self._look_aheads:
            self._restore_snapshot(snapshot)
            with self._merge_lora():
                yield
        if not self._look_aheads:
            with self._merge_lora():
                yield

    def state_dict(self) -> StateDict:
        """Return the surrogates and the round's choices. Checkpoints store these keys."""
        return {
            "choices": [self._sampled_indices, self.timesteps],
            "resident": self._trainer.take_snapshot() if self._trainer else [],
            **{f"snapshot {index}": item for index, item in enumerate(self.snapshots)},
            **{f"ahead {index}": item for index, item in enumerate(self._look_aheads)},
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore `state`, which came from a pool with the same arguments."""

        def list_snapshots(prefix: str) -> list[Snapshot]:
            count = sum(name.startswith(prefix) for name in state)
            return [state[f"{prefix} {index}"] for index in range(count)]

        self._sampled_indices, self.timesteps = state["choices"]
        self.snapshots, self._look_aheads = list_snapshots("snapshot"), list_snapshots("ahead")
        if self._trainer:
            self._restore_snapshot(state["resident"])

    def _restore_snapshot(self, snapshot: Snapshot) -> None:
        self.trainer.restore_snapshot(snapshot)
        self._merged_lora.invalidate()

    def _merge_lora(self) -> AbstractContextManager[None]:
        if not self._trainer:
            return nullcontext()
        if self.model.gradient_runner.gradient_checkpointing:  # no memory is left for the copies
            self._merged_lora.release()
            return nullcontext()
        return self._merged_lora.apply()
