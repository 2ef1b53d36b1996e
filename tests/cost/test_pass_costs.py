"""Hold the work and the memory of each pass to the product's own code at full size."""

import pytest
import torch
from fake_tensors import PeakMemoryCounter, build_fake_stable_diffusion
from torch.utils.flop_counter import FlopCounterMode

from metacloak import PRESETS
from metacloak.cloak.objectives import ObjectiveGradient
from metacloak.cost.estimates import RunEstimator
from metacloak.cost.memory import estimate_memory
from metacloak.cost.model_info import get_published_info

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def fake_model():
    return build_fake_stable_diffusion(torch.bfloat16)


@pytest.mark.parametrize("micro_batch_size", [2, 0], ids=["batch", "checkpointing"])
def test_gradient_cost_matches_stable_diffusion(fake_model, micro_batch_size):
    info, view_count = get_published_info("sd15"), max(micro_batch_size, 1)
    cost = RunEstimator(CPU, torch.bfloat16, micro_batch_size).configure_model(info, False)
    untrained = {"pool_steps": 0, "look_ahead": 0, "surrogate_steps": 0}
    settings = PRESETS["paper"].settings.apply_overrides(untrained)
    memory = estimate_memory(info, cost, settings, view_count, CPU, torch.bfloat16)

    fake_model.gradient_runner.set_micro_batch_size(micro_batch_size)
    weights = [weight for network in fake_model.networks for weight in network.parameters()]
    images, text = torch.zeros(view_count, 3, 512, 512), torch.zeros(1, 77, 768)
    compute_gradient = ObjectiveGradient(fake_model, "denoising")
    with PeakMemoryCounter(weights) as memory_counter:
        compute_gradient(images, images, text, torch.Generator())
    with FlopCounterMode(display=False) as flop_counter:  # its hooks keep recomputed tensors alive
        compute_gradient(images, images, text, torch.Generator())

    weight_bytes = sum(weight.nbytes for weight in weights)
    expected_flops = cost.count_gradients("denoising", view_count).flops
    assert memory.persistent_bytes == weight_bytes
    tolerance = 0.01 if micro_batch_size else 0.1  # checkpointing skips a block's last layers
    assert expected_flops == pytest.approx(flop_counter.get_total_flops(), rel=tolerance)
    assert memory.transient_bytes == pytest.approx(memory_counter.peak_bytes, rel=0.15)
