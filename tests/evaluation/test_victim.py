import numpy as np
import pytest
import torch
from PIL import Image

from metacloak import VICTIMS
from metacloak.config.miniature import scale_for_miniature
from metacloak.config.victims import build_victim_config, make_sampling_prompts
from metacloak.diffusion.trainer import Trainer
from metacloak.evaluation.victim import VictimTrainer
from metacloak.imaging.transforms import image_to_tensor
from metacloak.progress import ProgressTracker, run_to_completion

SHORT_SAMPLING = {"pictures": 2, "sampling_steps": 1, "training.sampling_steps": 1}


def run_victim(victim, images):
    """Return the grid of samples after `victim` trains on `images`."""
    class_image_count = min(2, victim.training.class_images)
    victim = victim.apply_overrides(SHORT_SAMPLING | {"training.class_images": class_image_count})
    trainer = VictimTrainer("mini", torch.device("cpu"), victim, "person")
    operation = trainer.run(images, make_sampling_prompts("person"), 0, ProgressTracker())
    return np.asarray(run_to_completion(operation), int)


@pytest.mark.parametrize("name", VICTIMS)
def test_victim_is_deterministic_and_depends_on_its_images(name, make_image):
    victim = scale_for_miniature(VICTIMS[name]).apply_overrides({"steps": 2})
    first, repeated, other = (run_victim(victim, [make_image(seed=seed)]) for seed in (0, 0, 1))
    assert first.shape == (2 * 64, 2 * 64, 3)
    assert np.array_equal(first, repeated) and not np.array_equal(first, other)


def test_full_training_learns_color_of_its_images():
    """The demo's test checks that a LoRA learns its subject, which takes more steps."""
    victim = scale_for_miniature(VICTIMS["diffusers"]).apply_overrides({"steps": 8})
    red, blue = (
        run_victim(victim, [Image.new("RGB", (64, 64), color)]).mean((0, 1))
        for color in ("red", "blue")
    )
    assert red[0] > blue[0] + 3 and blue[2] > red[2] + 3


def test_8_bit_adam_approximates_32_bit_adam(make_image):
    pytest.importorskip("bitsandbytes")
    victim = build_victim_config("diffusers", 4, False, {})
    baseline = run_victim(victim, [])
    exact, quantized = (
        run_victim(victim.apply_overrides({"training.adam_8bit": enabled}), [make_image()])
        - baseline
        for enabled in (False, True)
    )
    assert 0.9 < np.corrcoef(exact.ravel(), quantized.ravel())[0, 1] < 1


@pytest.fixture
def noise_image():
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 100, 3), dtype="uint8"))


@pytest.fixture
def trainer_calls(monkeypatch):
    """The arguments of each training step, which is skipped."""
    calls = []
    monkeypatch.setattr(Trainer, "step", lambda *args: calls.append(args))
    return calls


@pytest.mark.parametrize(("name", "is_centered"), [("kohya", True), ("replicate", False)])
def test_victim_encodes_one_crop_for_all_steps(noise_image, trainer_calls, name, is_centered):
    run_victim(build_victim_config(name, 2, False, {}), [noise_image])
    (trainer, moments, _), (_, later_moments, _) = trainer_calls
    crops = image_to_tensor(noise_image).unfold(2, 64, 1).permute(2, 0, 1, 3)
    errors = (trainer.model.encode(crops) - moments).abs().flatten(1).amax(1)
    assert later_moments is moments and errors.min() < 1e-3
    assert (errors.argmin() == 18) == is_centered


def test_transform_blurs_training_images(noise_image, trainer_calls):
    run_victim(build_victim_config("kohya", 4, True, {}), [noise_image])
    deviations = [samplers[0](generator).std() for _, samplers, generator in trainer_calls]
    assert min(deviations) < 0.8 * image_to_tensor(noise_image).std()
