import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, StableDiffusionPipeline

from metacloak import METHODS, PRESETS, mini
from metacloak.cloak.additive_perturbation import AdditivePerturbation
from metacloak.cloak.algorithm import CloakOptimizer
from metacloak.cloak.objectives import ObjectiveGradient
from metacloak.cloak.surrogate_pool import SurrogatePool
from metacloak.cost.workloads import get_protection_workloads
from metacloak.imaging.transforms import sample_trainer_transform
from metacloak.progress import ProgressTracker

SEED = 7
SUBJECT_PROMPT, CLASS_PROMPT = "a photo of sks person", "a photo of a person"
ADVDM_SETTINGS = METHODS["advdm"].build_settings(PRESETS["paper"].settings)


def make_optimizer(models, images, settings, class_images=None, generator=None):
    """Return an optimizer whose pools are initialized."""
    generator = generator or torch.Generator().manual_seed(SEED)
    perturbations = [AdditivePerturbation(image, 64, settings) for image in images]
    pools = []
    for model in models:
        class_moments = [] if class_images is None else list(model.encode(class_images))
        pools.append(SurrogatePool(model, settings, "person", class_moments, generator))
    progress = ProgressTracker()
    progress.set_workloads(get_protection_workloads([1] * len(images), settings, len(models), 0, 0))
    optimizer = CloakOptimizer(pools, perturbations, settings, generator, progress)
    list(optimizer.initialize_pools())
    return optimizer


def run_reference_algorithm(clean, class_images, settings, metadata):
    """Run the paper's pseudo-code on plain diffusers, with a deep copy for every model.

    It shares with the product only the transforms, which have their own oracle, and the order in
    which random numbers are drawn.
    """
    generator = torch.Generator().manual_seed(SEED)
    pipeline = StableDiffusionPipeline.from_pretrained(mini.MODEL, dtype=torch.float32)
    scheduler = DDPMScheduler.from_pretrained(mini.MODEL / "scheduler")

    def compute_errors(theta, images, prompts):
        tokens = pipeline.tokenizer(prompts, padding="max_length", return_tensors="pt").input_ids
        posterior = pipeline.vae.encode(2 * torch.stack(images) - 1).latent_dist
        posterior_noise, epsilon = torch.randn(2, *posterior.mean.shape, generator=generator)
        timesteps = torch.randint(1000, (len(images),), generator=generator)
        latents = posterior.mean + posterior.std * posterior_noise
        latents = latents * pipeline.vae.config.scaling_factor
        noisy = scheduler.add_noise(latents, epsilon, timesteps)
        predicted = theta["unet"](noisy, timesteps, theta["text"](tokens)[0]).sample
        velocity = scheduler.get_velocity(latents, epsilon, timesteps)
        return F.mse_loss(predicted, velocity, reduction="none").mean((1, 2, 3))

    def transform_images(images):
        return [sample_trainer_transform(each, settings.transforms, generator) for each in images]

    def sample_pair(images):
        return images[torch.randperm(len(images), generator=generator)[:2]]

    def train_model(model, images):
        theta, adam = model
        batch = [*transform_images(sample_pair(images)), *sample_pair(class_images)]
        errors = compute_errors(theta, batch, [SUBJECT_PROMPT] * 2 + [CLASS_PROMPT] * 2)
        adam.zero_grad()
        (errors[:2].mean() + settings.training.prior_weight * errors[2:].mean()).backward()
        torch.nn.utils.clip_grad_norm_(theta.parameters(), 1.0)
        adam.step()

    theta = torch.nn.ModuleDict({"unet": pipeline.unet, "text": pipeline.text_encoder})
    rate, groups = settings.training.learning_rate * metadata.learning_rate_scale, []
    for name, weight in theta.named_parameters():
        scale = metadata.token_table_scale if "token_emb" in name else 1
        groups.append({"params": weight, "lr": rate * scale})
    model, pool = (theta, torch.optim.AdamW(groups)), []
    snapshot_steps = [
        m * settings.pool_steps // settings.surrogates for m in range(1, settings.surrogates + 1)
    ]
    for step in range(1, settings.pool_steps + 1):
        train_model(model, clean)
        pool += [copy.deepcopy(model) for _ in range(snapshot_steps.count(step))]

    x, radius = clean.clone(), settings.radius / 255
    for _ in range(settings.round_count):
        indices = torch.randperm(len(pool), generator=generator)[: settings.surrogates_per_round]
        surrogates = [pool[index] for index in indices]
        look_aheads = [copy.deepcopy(model) for model in surrogates]
        for model in look_aheads:
            for _ in range(settings.look_ahead):
                train_model(model, x)
        for _ in range(settings.steps_per_round):
            x.requires_grad_()
            errors = []
            for theta, _ in look_aheads:
                views = transform_images(x.repeat_interleave(settings.transform_samples, 0))
                errors += compute_errors(theta, views, [SUBJECT_PROMPT] * len(views))
            (gradient,) = torch.autograd.grad(sum(errors) / len(errors), x)
            x = x.detach() + settings.step_size / 255 * gradient.sign()
            x = x.clamp(clean - radius, clean + radius).clamp(0, 1)
        for model in surrogates:
            train_model(model, x)
    return x, [list(theta.parameters()) for theta, _ in pool]


@pytest.mark.parametrize("count", [1, 2])
def test_optimizer_matches_reference_algorithm(load_cpu_model, make_image, count):
    settings = PRESETS["paper"].settings.apply_overrides(
        {
            "steps": 4,
            "steps_per_round": 2,
            "radius": 3,
            "surrogates": 3,
            "pool_steps": 4,
            "surrogates_per_round": count,
            "look_ahead": count,
            "transform_samples": count,
            "training.prior_weight": 0.7,
            "training.learning_rate": 5e-6,
        }
    )
    images = [make_image(64, 64, seed) for seed in range(6)]
    clean, class_images = (torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255).chunk(2)
    model = load_cpu_model(trainable=True)
    model.gradient_runner.set_micro_batch_size(2)
    initial_weights = [*model.unet.parameters(), *model.text_encoder.parameters()]

    def flatten_weights(weights):
        return torch.cat([weight.flatten() for weight in weights[: len(initial_weights)]])

    initial = flatten_weights(initial_weights)
    optimizer = make_optimizer([model], images[:3], settings, class_images)
    list(optimizer.optimize_perturbations())

    expected, surrogates = run_reference_algorithm(clean, class_images, settings, model.metadata)
    pairs = zip(optimizer.perturbations, images[:3], strict=True)
    actual = np.stack([perturbation.apply_to_image(image) for perturbation, image in pairs])
    # Rounding may flip the sign of a gradient that is nearly zero.
    assert (actual == (255 * expected).round().permute(0, 2, 3, 1).numpy()).mean() > 0.99
    for snapshot, weights in zip(optimizer.pools[0].snapshots, surrogates, strict=True):
        error = flatten_weights(snapshot) - flatten_weights(weights)
        assert error.norm() < 0.02 * (flatten_weights(weights) - initial).norm()


@pytest.mark.parametrize("preset", ["standard", "paper"])
def test_look_ahead_is_undone_exactly(load_cpu_model, make_image, preset):
    overrides = {"steps": 1, "surrogates": 1, "pool_steps": 2, "look_ahead": 3}
    settings = PRESETS[preset].settings.apply_overrides(overrides | {"surrogate_steps": 0})
    model = load_cpu_model(trainable=True)
    optimizer = make_optimizer([model], [make_image()], settings, torch.zeros(1, 3, 64, 64))
    (pool,) = optimizer.pools

    def copy_state():
        tensors = [*model.unet.state_dict().values(), *model.text_encoder.state_dict().values()]
        for state in pool.trainer.optimizer.state.values():
            tensors += state.values()
        return [tensor.clone() for tensor in (*tensors, pool.embed_subject_prompt())]

    expected = copy_state()
    list(optimizer.optimize_perturbations())
    assert not all(map(torch.equal, expected, copy_state(), strict=True))
    pool.load_surrogate(0)
    assert all(map(torch.equal, expected, copy_state(), strict=True))


def test_ensemble_averages_rounds_of_its_models(load_cpu_model, make_image):
    def optimize_delta(models, generator=None):
        settings = ADVDM_SETTINGS.scale_to_steps(3)
        optimizer = make_optimizer(models, [make_image()], settings, generator=generator)
        list(optimizer.optimize_perturbations())
        return optimizer.perturbations[0].delta

    models, generator = (
        [load_cpu_model("mini"), load_cpu_model("mini2")],
        torch.Generator().manual_seed(SEED),
    )
    first, second = (optimize_delta([model], generator) for model in models)
    assert not torch.equal(first, second)
    assert torch.equal(optimize_delta(models), (first + second) / 2)


def test_timestep_search_keeps_timesteps_with_large_gradients(
    load_cpu_model, make_image, monkeypatch
):
    def compute_gradient(self, images, references, text, generator, timestep):
        return torch.full_like(images, 1000) - timestep

    monkeypatch.setattr(ObjectiveGradient, "__call__", compute_gradient)
    settings = ADVDM_SETTINGS.apply_overrides({"timestep_search": 50})
    generator = torch.Generator().manual_seed(0)
    (pool,) = make_optimizer(
        [load_cpu_model()], [make_image()], settings, generator=generator
    ).pools
    assert 59 < len(pool.timesteps) <= 100 and pool.timesteps.median() < 150
