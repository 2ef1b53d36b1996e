import pytest
import torch

from metacloak import NotFiniteError
from metacloak.diffusion.devices import choose_micro_batch
from metacloak.diffusion.gradients import GradientRunner


def make_runner(dtype=torch.float32, micro_batch_size=8, enable_checkpointing=lambda: None):
    return GradientRunner(torch.device("cpu"), dtype, micro_batch_size, enable_checkpointing)


@pytest.mark.parametrize("slope", [1e-9, 1e3])
def test_runner_scales_float16_loss_into_range(slope):
    runner = make_runner(torch.float16)
    gradient = runner.compute_input_gradient(lambda x: x.half().float() * slope, torch.ones(1))
    runner.check_finite()
    assert gradient.item() == pytest.approx(slope, rel=1e-2, abs=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("loss", [torch.log, torch.sqrt])
def test_check_finite_reports_an_earlier_pass(loss, dtype):
    runner = make_runner(dtype)
    for value in 0.0, 1.0:
        runner.compute_input_gradient(loss, torch.tensor([value]))
    with pytest.raises(NotFiniteError):
        runner.check_finite()


def test_compute_weight_gradients_rejects_infinite_gradient():
    weight = torch.zeros((), requires_grad=True)
    weight.grad = torch.zeros(())
    with pytest.raises(NotFiniteError):
        make_runner().compute_weight_gradients(lambda x: x * weight.sqrt(), [weight], torch.ones(1))


@pytest.mark.parametrize(
    ("capacity", "expected_size", "expected_call_count"), [(5, 8, 0), (3, 2, 0), (0.5, 1, 1)]
)
def test_runner_shrinks_pass_when_out_of_memory(capacity, expected_size, expected_call_count):
    checkpointing_calls, rows = [], torch.arange(5.0)
    weight = torch.tensor(3.0, requires_grad=True)
    weight.grad = torch.tensor(99.0)

    def compute_loss(x):
        if len(x) / (1 + len(checkpointing_calls)) > capacity:
            raise torch.OutOfMemoryError
        return weight * x**2

    runner = make_runner(enable_checkpointing=lambda: checkpointing_calls.append(1))
    assert runner.compute_weight_gradients(compute_loss, [weight], rows) == 90
    assert weight.grad == 30
    assert torch.equal(runner.compute_input_gradient(compute_loss, rows), 6 * rows)
    assert runner.micro_batch_size == expected_size
    assert len(checkpointing_calls) == expected_call_count


def test_runner_discards_gradients_of_failed_attempt():
    weight, batches = torch.tensor(1.0, requires_grad=True), []
    weight.grad = torch.zeros(())

    def compute_loss(x):
        batches.append(x)
        if len(batches) == 2:
            raise torch.OutOfMemoryError
        return weight * x

    runner = make_runner(micro_batch_size=2)
    runner.compute_weight_gradients(compute_loss, [weight], torch.arange(4.0))
    assert weight.grad == 6


def test_runner_raises_when_checkpointing_does_not_fit():
    def compute_loss(x):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        make_runner().compute_input_gradient(compute_loss, torch.ones(3))


@pytest.mark.parametrize(("free_gib", "expected"), [(1.5, 0), (5.5, 1), (21, 6), (78, 8)])
def test_micro_batch_grows_with_cuda_memory(monkeypatch, free_gib, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gib * 2**30, 0))
    assert choose_micro_batch(torch.device("cuda"), 512) == expected
    runner = make_runner(micro_batch_size=expected)
    assert runner.micro_batch_size == max(expected, 1)
    assert runner.gradient_checkpointing == (expected == 0)
