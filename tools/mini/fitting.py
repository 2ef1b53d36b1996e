"""The training loop that the miniature's networks share: Muon, with checkpoints."""

import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from metacloak.diffusion.devices import choose_dtype


def use_fast_precision() -> torch.autocast:
    is_half = choose_dtype(torch.device("cpu")) == torch.bfloat16
    return torch.autocast("cpu", torch.bfloat16, enabled=is_half)


def fit_model(
    model: nn.Module,
    compute_loss: Callable[[], Tensor],
    step_count: int,
    learning_rate: float,
    checkpoint_path: Path,
) -> None:
    """Minimize `compute_loss`, resuming from `checkpoint_path` if it exists."""
    model.to(memory_format=torch.channels_last).train()
    matrices, other_weights = [], []
    for name, weight in model.named_parameters():
        is_matrix = (
            weight.ndim > 1
            and min(_flatten_to_matrix(weight).shape) >= 16
            and "embedding" not in name
        )
        (matrices if is_matrix else other_weights).append(weight)
    # Muon takes matrices only, so it gets a flat view of each convolution's own memory.
    views = [_flatten_to_matrix(weight.detach()) for weight in matrices]
    optimizers = [
        torch.optim.Muon(views, learning_rate, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(
            other_weights, learning_rate, betas=(0.9, 0.99), weight_decay=0, fused=True
        ),
    ]
    parts: list[nn.Module | torch.optim.Optimizer] = [model, *optimizers]
    completed_steps = 0
    if checkpoint_path.exists():
        completed_steps, *states = torch.load(checkpoint_path)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)

    start_time, recent_losses = time.monotonic(), []
    for step in range(completed_steps + 1, step_count + 1):
        torch.manual_seed(step)
        with use_fast_precision():
            value = compute_loss()
        model.zero_grad()
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for view, weight in zip(views, matrices, strict=True):
            view.grad = None if weight.grad is None else _flatten_to_matrix(weight.grad)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate * min(
                step / 50, 1, (1.01 - step / step_count) / 0.6
            )
            optimizer.step()
        recent_losses.append(value.item())
        if step % 200 == 0 or step == step_count:
            torch.save([step, *(part.state_dict() for part in parts)], checkpoint_path)
            elapsed = time.monotonic() - start_time
            mean_loss = sum(recent_losses) / len(recent_losses)
            print(f"{step}/{step_count} loss {mean_loss:.4f} {elapsed:.0f} s", flush=True)
            recent_losses.clear()
    model.eval().to(memory_format=torch.contiguous_format)


def _flatten_to_matrix(weight: Tensor) -> Tensor:
    return weight.movedim(1, -1).flatten(1)
