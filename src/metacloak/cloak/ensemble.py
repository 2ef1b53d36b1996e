"""Average the updates that several models make to the same perturbations in one round."""

from collections.abc import Sequence

import torch
from torch import Tensor

from metacloak.cloak.pattern import PatternState, copy_tensors, list_state_tensors
from metacloak.cloak.surrogate_pool import StateDict


class EnsembleAverage:
    """Gives each of `model_count` models the same starting point, and averages their results."""

    def __init__(self, perturbations: Sequence[PatternState], model_count: int) -> None:
        """`perturbations` are modified in place."""
        self._perturbations, self._model_count = perturbations, model_count
        self._initial_values: list[Tensor] = []
        self._means: list[Tensor] = []

    def start_round(self) -> None:
        """Record the current values as the starting point."""
        values = list_state_tensors(self._perturbations)
        self._initial_values = [value.clone() for value in values]
        self._means = [torch.zeros_like(value) for value in self._initial_values]

    def accumulate(self, is_last_model: bool) -> None:
        """Add one model's result. Then load the starting point or, after the last, the mean."""
        values = list_state_tensors(self._perturbations)
        for mean, value in zip(self._means, values, strict=True):
            mean += value / self._model_count
        copy_tensors(values, self._means if is_last_model else self._initial_values)

    def state_dict(self) -> StateDict:
        """Return the starting point and the partial mean. Checkpoints store these keys."""
        return {"start": self._initial_values, "total": self._means}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the keys of `state_dict` from `state`."""
        self._initial_values, self._means = state["start"], state["total"]
