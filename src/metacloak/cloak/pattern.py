"""Bounded tensors, and projected gradient ascent with momentum on them."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor, nn

_PATTERN_AXES = -3, -2, -1
_MIN_DIVISOR = 1e-30


class PatternState(nn.Module):
    """`delta`, in grey levels between `low` and `high`, and the momentum of its steps.

    A subclass must call `_set_bounds`, which creates the tensors.
    """

    @torch.no_grad()
    def initialize_uniform(self, amplitude: float, generator: Generator) -> None:
        """Draw `delta` from [-`amplitude`, `amplitude`] with `generator`, and clamp it."""
        self.delta.uniform_(-amplitude, amplitude, generator=generator).clamp_(self.low, self.high)

    def _set_bounds(self, low: Tensor, high: Tensor) -> None:
        self.low, self.high, self.is_free = nn.Buffer(low), nn.Buffer(high), nn.Buffer(low < high)
        self.delta = nn.Parameter(torch.zeros_like(low))
        self.velocity = nn.Buffer(torch.zeros_like(low))


class BoundedPattern(PatternState):
    """One CHW pattern that takes steps, or an NCHW batch of patterns that step independently."""

    project: nn.Module | None
    """Enforces further limits in place. Without any, the best step is a sign step."""
    fill_fraction: Tensor | float
    """The fraction of each pattern's elements that are not zero padding."""

    def __init__(self, momentum: float) -> None:
        """`momentum` is the factor by which `velocity` decays at each step."""
        super().__init__()
        self._momentum, self.project, self.fill_fraction = momentum, None, 1.0

    def take_gradient(self, chroma_weight: Tensor | float = 1.0) -> Tensor:
        """Clear `delta.grad`, and return it with a root mean square of 1 in each pattern.

        Each channel's difference from the mean of the channels is multiplied by `chroma_weight`.
        """
        gradient, self.delta.grad = self.delta.grad, None
        assert gradient is not None
        return self._normalize(gradient.mean(-3, keepdim=True).lerp(gradient, chroma_weight))

    @torch.no_grad()
    def apply_pgd_step(self, direction: Tensor, step_size: float) -> None:
        """Equation 7: step by `step_size` along `direction`, and project onto the limits."""
        self.velocity.mul_(self._momentum).add_(direction)
        if self.project:
            self.delta.add_(self._normalize(self.velocity) * self.is_free, alpha=step_size)
            self.project(self.delta)
        else:
            self.delta.add_(self.velocity.sign(), alpha=step_size)
        self.delta.clamp_(self.low, self.high)

    def _normalize(self, values: Tensor) -> Tensor:
        """Return `values` with a root mean square of 1 in each pattern that is not all 0."""
        peaks = values.abs().amax(_PATTERN_AXES, keepdim=True)
        values = values / peaks.clamp(min=_MIN_DIVISOR)  # otherwise the squares may underflow
        mean_squares = compute_pattern_means(values.square(), self.fill_fraction)
        return values / mean_squares.sqrt().clamp(min=_MIN_DIVISOR)


def compute_pattern_means(values: Tensor, fill_fraction: Tensor | float) -> Tensor:
    """Return the mean of each CHW pattern in `values`, of which `fill_fraction` is not padding."""
    return values.mean(_PATTERN_AXES, keepdim=True) / fill_fraction


def list_state_tensors(patterns: Sequence[PatternState]) -> list[Tensor]:
    """Return the tensors of `patterns` that a step changes. They share the patterns' memory."""
    return [tensor.detach() for item in patterns for tensor in (item.delta, item.velocity)]


def copy_tensors(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each of `sources` into the tensor at the same index of `destinations`."""
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)
