"""Forward and backward passes over any number of images, within the device's memory."""

import gc
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from metacloak.diffusion.cuda_graphs import CudaGraphFunction, PassFunction
from metacloak.diffusion.devices import is_out_of_memory, release_cached_memory
from metacloak.errors import NotFiniteError
from metacloak.imaging.transforms import copy_to_device

Loss = Callable[..., Tensor]
"""Maps tensors with a row for each image to each image's loss. `CudaGraphFunction` restricts it."""

_INITIAL_FLOAT16_LOSS_SCALE, _LOSS_SCALE_DIVISOR = 2.0**16, 4


class GradientRunner:
    """Runs passes in micro-batches. It draws no random numbers, so a failed pass can be repeated.

    When memory runs out, it halves the micro-batch. At one image it enables gradient
    checkpointing, and only after that does it raise the error.
    """

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        micro_batch_size: int,
        enable_checkpointing: Callable[[], None],
    ) -> None:
        """Create the runner.

        Args:
            device: The device of the networks.
            dtype: The data type in which they compute. float16 gets a scaled loss.
            micro_batch_size: See `set_micro_batch_size`.
            enable_checkpointing: Enables gradient checkpointing in the networks.
        """
        self.gradient_checkpointing = False
        self._device, self._enable_checkpointing = device, enable_checkpointing
        self._loss_scale = _INITIAL_FLOAT16_LOSS_SCALE if dtype == torch.float16 else 1.0
        self._is_finite: Tensor | bool = True
        self._graphs: dict[Hashable, CudaGraphFunction] = {}
        self._eager_losses: set[Loss] = set()
        self.set_micro_batch_size(micro_batch_size)

    def forward(self, function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        """Return `function(rows)`, computed in micro-batches."""

        def run_forward() -> Tensor:
            return torch.cat([function(chunk) for chunk in rows.split(self.micro_batch_size)])

        return self._retry_on_out_of_memory(run_forward, len(rows))

    def compute_input_gradient(self, loss: Loss, *inputs: Tensor, replay: bool = True) -> Tensor:
        """Return the gradient of the summed `loss` with respect to the first of `inputs`.

        Except in float16, this does not wait for the device. Call `check_finite` before a result
        is stored. With `replay=False`, `loss` is never captured in a CUDA graph.
        """
        if not replay:
            self._eager_losses.add(loss)
        _, (gradient,) = self._compute_gradients(loss, [], inputs)
        return gradient

    def compute_weight_gradients(
        self, loss: Loss, weights: Sequence[Tensor], *inputs: Tensor
    ) -> float:
        """Return the summed `loss` of `inputs`, and write its gradient into `grad` of `weights`."""
        total_loss, _ = self._compute_gradients(loss, list(weights), inputs)
        self.check_finite()
        return total_loss.item()

    def check_finite(self) -> None:
        """Wait for the device. Raise `NotFiniteError` if a pass since the last check failed."""
        is_finite, self._is_finite = self._is_finite, True
        if not is_finite:
            raise NotFiniteError(
                "The loss or its gradient is not finite, so the run stopped and wrote nothing. "
                "The model's weights may be damaged, or the learning rate too high.",
                hint="In half precision, try `precision='float32'`.",
            )

    def clear_cuda_graphs(self) -> None:
        """Discard the captured graphs. Call it whenever a network's modules change."""
        self._graphs.clear()

    def set_micro_batch_size(self, size: int) -> None:
        """Process `size` images in one pass. 0 means one image, with gradient checkpointing."""
        self.micro_batch_size = max(size, 1)
        if not size:
            self.gradient_checkpointing = True
            self._enable_checkpointing()

    def _compute_gradients(
        self, loss: Loss, weights: list[Tensor], inputs: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the summed loss and its gradients. A scaled loss that overflows is retried."""
        inputs = [copy_to_device(tensor.detach(), self._device) for tensor in inputs]
        run_passes = partial(self._run_micro_batches, loss, weights, inputs)
        while True:
            total_loss, gradients = self._retry_on_out_of_memory(run_passes, len(inputs[0]))
            if self._loss_scale > 1:
                torch._foreach_div_(gradients, self._loss_scale)
            is_finite = (total_loss + torch.nn.utils.get_total_norm(gradients)).isfinite()
            if self._loss_scale == 1 or is_finite or not total_loss.isfinite():
                self._is_finite = is_finite & self._is_finite
                return total_loss, gradients
            self._loss_scale /= _LOSS_SCALE_DIVISOR
            self.clear_cuda_graphs()

    def _run_micro_batches(
        self, loss: Loss, weights: list[Tensor], inputs: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        weight_gradients = [weight.grad for weight in weights if weight.grad is not None]
        if weight_gradients:
            torch._foreach_zero_(weight_gradients)
        batches = zip(*(tensor.split(self.micro_batch_size) for tensor in inputs), strict=True)
        outputs = [self._get_pass_function(loss, weights, batch)(*batch) for batch in batches]
        losses, *input_gradients = map(torch.cat, zip(*outputs, strict=True))
        return losses.sum(), weight_gradients or input_gradients

    def _get_pass_function(
        self, loss: Loss, weights: list[Tensor], batch: Sequence[Tensor]
    ) -> PassFunction:
        function = partial(_run_pass, loss, weights, self._loss_scale)
        if self._device.type != "cuda" or self.gradient_checkpointing or loss in self._eager_losses:
            return function
        key = loss, *(tensor.shape for tensor in batch)
        if key not in self._graphs:
            sibling = next(iter(self._graphs.values()), None)
            self._graphs[key] = CudaGraphFunction(function, self._device, sibling)
        return self._graphs[key]

    def _retry_on_out_of_memory[T](self, function: Callable[[], T], row_count: int) -> T:
        while True:
            try:
                return function()
            except RuntimeError as error:
                if self.gradient_checkpointing or not is_out_of_memory(error):
                    raise
            # Outside the handler, the traceback no longer references the failed pass's tensors.
            self.clear_cuda_graphs()
            gc.collect()
            release_cached_memory(self._device)
            self.set_micro_batch_size(min(self.micro_batch_size, max(row_count, 2)) // 2)


@torch.enable_grad()
def _run_pass(
    loss: Loss, weights: list[Tensor], loss_scale: float, first_input: Tensor, *inputs: Tensor
) -> list[Tensor]:
    """Return the losses and, unless it accumulates into `weights`, the first input's gradient."""
    first_input = first_input.detach().requires_grad_(not weights)
    losses = loss(first_input, *inputs)
    scaled_loss = losses.sum() * loss_scale
    if weights:
        scaled_loss.backward(inputs=weights)
        return [losses.detach()]
    return [losses.detach(), *torch.autograd.grad(scaled_loss, first_input)]
