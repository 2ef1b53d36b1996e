"""Tests that need a GPU. `benchmarks/gpu.sh` runs them."""

import copy

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from face_models import draw_portrait

import metacloak
from metacloak import mini
from metacloak.diffusion.acceleration import accelerate_network, supports_fused_layers
from metacloak.diffusion.gradients import GradientRunner
from metacloak.protection.checkpoint import Checkpoint

MIN_CORRELATION = 0.7
"""Half precision flips the sign of small gradients. Unrelated cloaks have a correlation near 0."""


@pytest.fixture(params=["cuda", "mps"])
def device(request):
    if not torch.get_device_module(request.param).is_available():
        pytest.skip(f"no {request.param} device")
    return request.param


cuda_only = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def make_network(kind):
    """Return the miniature's UNet, or its VAE with random weights and an attention layer."""
    if kind == "unet":
        return UNet2DConditionModel.from_pretrained(mini.MODEL / kind).requires_grad_(False)
    torch.manual_seed(0)
    config = AutoencoderKL.load_config(mini.MODEL / kind) | {"mid_block_add_attention": True}
    return AutoencoderKL.from_config(config).requires_grad_(False).eval()


def compute_cloak_correlation(results, original):
    deltas = [(np.asarray(result.photos[0].image, int) - original).ravel() for result in results]
    return np.corrcoef(*deltas)[0, 1]


@pytest.mark.parametrize("name", ["paper", *metacloak.METHODS])
def test_method_matches_cpu(make_image, device, name):
    options = {"model": "mini", "steps": 3, "seed": 0, "settings": {"training.sampling_steps": 5}}
    options["preset" if name == "paper" else "method"] = name
    results = [metacloak.protect(make_image(), device=each, **options) for each in ("cpu", device)]
    assert compute_cloak_correlation(results, make_image()) > MIN_CORRELATION


@pytest.mark.parametrize("preset", ["instant", "laptop"])
def test_face_preset_matches_cpu(face_options, device, preset):
    image, options = draw_portrait(), {"preset": preset, "steps": 9, "seed": 0} | face_options
    if preset == "laptop":
        options["model"] = "mini"
    results = [metacloak.protect(image, device=each, **options) for each in ("cpu", device)]
    assert compute_cloak_correlation(results, image) > MIN_CORRELATION


@pytest.mark.parametrize("method", ["metacloak", "easpl"])
def test_interrupted_run_resumes(make_image, device, method, tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpoint, "is_due", lambda _: True)
    options = {"model": "mini", "method": method, "steps": 12, "seed": 0, "device": device}
    expected = metacloak.protect(make_image(), **options)
    events = metacloak.iter_protect(make_image(), tmp_path, **options)
    next(event for event in events if event.stage == "crafting" and event.fraction > 0.6)
    events.close()
    notices = []
    resumed = metacloak.protect(
        make_image(), tmp_path, on_progress=lambda event: notices.append(event.notice), **options
    )
    assert any("Resuming" in notice for notice in filter(None, notices))
    assert compute_cloak_correlation([expected, resumed], make_image()) > MIN_CORRELATION


@pytest.mark.parametrize("victim", ["lora", "dreambooth", "textual-inversion"])
def test_victim_matches_cpu(tmp_path, device, victim):
    directory = mini.SAMPLES / "subject-1"
    options = {"model": "mini", "victim": victim, "steps": 10, "seeds": 2, "purify": "diffusion"}
    options |= {"metrics": "mini-identity", "settings": {"pictures": 4, "sampling_steps": 10}}
    scores = []
    for name in "cpu", device:
        audit = metacloak.audit(directory, directory, tmp_path / name, device=name, **options)
        scores.append(audit.trials[1].clean.runs[0].scores["mini-identity"])
    assert np.corrcoef(*scores)[0, 1] > MIN_CORRELATION


@cuda_only
@pytest.mark.parametrize("output_format", ["png", "webp"])
def test_image_steps_do_not_synchronize(make_image, device, output_format, monkeypatch):
    """CUDA raises an error at any synchronization in 14 passes, once all graphs are captured."""
    pass_count, compute_gradient = 0, GradientRunner.compute_input_gradient

    def compute_strictly(*arguments, **options):
        nonlocal pass_count
        pass_count += 1
        torch.cuda.set_sync_debug_mode("error" if 16 <= pass_count < 30 else "default")
        return compute_gradient(*arguments, **options)

    monkeypatch.setattr(GradientRunner, "compute_input_gradient", compute_strictly)
    options = {"model": "mini", "steps": 20, "format": output_format, "precision": "bfloat16"}
    settings = {"steps_per_round": 20, "upload.jpeg_chance": 1}
    try:
        images = [make_image(80, 64), make_image(64, 100, 1).convert("L")]
        metacloak.protect(images, device=device, settings=settings, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert pass_count > 30


@cuda_only
def test_cuda_graph_reads_new_inputs_and_weights(device):
    runner = GradientRunner(torch.device(device), torch.float32, 2, lambda: None)
    weight = torch.zeros((), device=device)

    def compute_loss(values):
        return weight * values.square()

    for index in range(4):
        values = torch.arange(5.0) + index
        weight.fill_(index)
        gradient = runner.compute_input_gradient(compute_loss, values)
        assert torch.equal(gradient.cpu(), 2 * index * values)


@cuda_only
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["vae", "unet"])
def test_fused_layers_are_as_accurate_as_native_ones(device, kind, dtype):
    if not supports_fused_layers(torch.device(device)):
        pytest.skip("Triton does not run on this machine")
    exact = make_network(kind).to(device, torch.float32)
    native = copy.deepcopy(exact).to(dtype)
    fused = copy.deepcopy(native)
    accelerate_network(fused, torch.device(device))
    assert fused.state_dict().keys() == native.state_dict().keys()

    def compute_outputs(network):
        generator = torch.Generator().manual_seed(0)
        shape = (3, 3, 72, 104) if kind == "vae" else (3, network.config.in_channels, 10, 14)
        batch = torch.randn(shape, generator=generator).to(device, network.dtype).requires_grad_()
        if kind == "vae":
            output = network.encode(batch).latent_dist.mean
        else:
            text = torch.randn(3, 5, network.config.cross_attention_dim, generator=generator)
            output = network(batch, torch.tensor([9, 500, 900]).to(device), text.to(batch)).sample
        direction = torch.randn(output.shape, generator=generator).to(output)
        return output.float(), torch.autograd.grad(output, batch, direction)[0].float()

    outputs = zip(*map(compute_outputs, (exact, native, fused)), strict=True)
    for expected, native_output, fused_output in outputs:
        assert (fused_output - expected).norm() < 1.3 * (native_output - expected).norm()
