import pytest
import torch
from small_pipelines import make_generator

from metacloak import PRESETS, VICTIMS
from metacloak.config.training import TrainingConfig
from metacloak.diffusion.class_images import ClassImages
from metacloak.diffusion.prompts import make_template_prompts
from metacloak.diffusion.trainer import Trainer
from metacloak.imaging.transforms import image_to_tensor
from metacloak.mini.portraits import subject
from metacloak.progress import ProgressTracker, run_to_completion


def encode_random_images(model, count=2):
    size = model.resolution, model.resolution
    return model.encode(torch.rand(count, 3, *size, generator=make_generator()))


def make_trainer(model, class_moments=(), **fields):
    return Trainer(model, TrainingConfig(**fields), "person", list(class_moments), make_generator())


@pytest.mark.parametrize("preset", ["standard", "paper"])
def test_training_lowers_error_on_held_out_images(load_cpu_model, preset):
    model, generator = load_cpu_model(trainable=True), make_generator()
    moments = model.encode(torch.stack([image_to_tensor(image) for image in subject(5, 70)]))
    training = PRESETS[preset].settings.training
    trainer = Trainer(model, training, "person", list(moments[4:6]), generator)
    noise = model.sample_noise(64, make_generator(1))

    def measure_error():
        text = trainer.embed_subject_prompt()
        return model.compute_denoising_error(moments[6:], text, noise).mean()

    initial_error = measure_error()
    for _ in range(60):
        trainer.step(moments[:4], generator)
    assert measure_error() < 0.98 * initial_error


@pytest.mark.parametrize(
    ("fields", "expected_network_count", "changes_text"),
    [
        ({"lora_rank": 2}, 3, True),
        ({"lora_rank": 2, "text_encoder": False}, 1, False),
        ({"lora_rank": 2, "text_encoder": False, "token_learning_rate": 1e-2}, 1, True),
        ({}, 3, True),
        ({"text_encoder": False}, 1, False),
        ({"textual_inversion": True}, 0, True),
    ],
)
def test_step_changes_only_selected_networks_and_snapshot_undoes_it(
    load_cpu_model, get_pipeline_directory, fields, expected_network_count, changes_text
):
    model = load_cpu_model(get_pipeline_directory("sdxl"), trainable=True)
    base_weights = {weight: weight.clone() for weight in model.unet.parameters()}
    moments, trainer = (
        encode_random_images(model),
        make_trainer(model, learning_rate=1e-3, **fields),
    )
    initial_weights = [[weight.clone() for weight in item.parameters()] for item in model.networks]
    snapshot, initial_text = trainer.take_snapshot(), trainer.embed_subject_prompt()
    losses = [trainer.step(moments, make_generator()) for _ in range(2)]
    assert losses[1] < losses[0]

    changed_networks = [
        network
        for network, weights in zip(model.networks, initial_weights, strict=True)
        if not all(map(torch.equal, network.parameters(), weights, strict=True))
    ]
    training = TrainingConfig(**fields)
    assert changed_networks == model.get_trainable_networks(training)
    assert len(changed_networks) == expected_network_count
    keeps_base_weights = all(torch.equal(*pair) for pair in base_weights.items())
    assert keeps_base_weights != training.trains_all_weights
    assert not any(weight.requires_grad for weight in trainer.weights)
    change = (trainer.embed_subject_prompt() - initial_text)[0].abs()
    for block in change[:-1, :16], change[:-1, 16:], change[-1]:  # two encoders, and the pooled
        assert (block.max() > 1e-5) == changes_text
    trainer.restore_snapshot(snapshot)
    assert trainer.step(moments, make_generator()) == pytest.approx(losses[0], rel=1e-6)


def test_lora_is_float32_over_half_precision_weights(load_cpu_model):
    model = load_cpu_model(dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="trainable=True"):
        make_trainer(model)
    trainer = make_trainer(model, lora_rank=4)
    trainer.step(encode_random_images(model), make_generator())
    assert {weight.dtype for weight in trainer.weights} == {torch.float32}


def test_textual_inversion_starts_from_class_token_and_changes_no_other(load_cpu_model):
    model = load_cpu_model()
    class_text, other_text = model.embed_prompts(["a photo of person person", "a photo of a dog"])
    trainer = make_trainer(model, textual_inversion=True)
    assert torch.allclose(trainer.embed_subject_prompt()[0], class_text, atol=1e-5)
    trainer.step(encode_random_images(model), make_generator())
    assert not torch.allclose(trainer.embed_subject_prompt()[0], class_text, atol=1e-5)
    assert torch.allclose(model.embed_prompts(["a photo of a dog"])[0], other_text, atol=1e-5)


def test_token_has_its_own_learning_rate(load_cpu_model):
    model = load_cpu_model()
    trainer = make_trainer(model, lora_rank=1, learning_rate=1e-4, token_learning_rate=3e-4)
    initial_weights = [weight.clone() for weight in trainer.weights]
    trainer.step(encode_random_images(model), make_generator())
    *lora_steps, token_step = (
        (weight - initial).abs().max() / model.metadata.learning_rate_scale
        for weight, initial in zip(trainer.weights, initial_weights, strict=True)
    )
    # Adam's first step has the size of the learning rate.
    assert (max(lora_steps), token_step) == pytest.approx((1e-4, 3e-4), rel=0.05)


def test_prompt_templates_caption_subject_rows_only(load_cpu_model, monkeypatch):
    model, texts = load_cpu_model(), []
    compute_error = model.compute_denoising_error

    def record_text(moments, text, noise):
        texts.extend(text.detach())
        return compute_error(moments, text, noise)

    monkeypatch.setattr(model, "compute_denoising_error", record_text)
    moments = encode_random_images(model)
    trainer = make_trainer(
        model, moments, textual_inversion=True, prompt_templates=True, batch_size=6
    )
    templates = make_template_prompts("person")
    candidates = model.embed_prompts([*templates, "a photo of a person"])
    trainer.step(moments, make_generator())
    distances = torch.cdist(torch.stack(texts).flatten(1), candidates.flatten(1))
    indices = distances.argmin(1).tolist()
    assert len(set(templates)) == 27
    assert len(set(indices[:6]) - {27}) > 2 and 27 not in indices[:6]
    assert indices[6:] == [27] * 6


@pytest.mark.parametrize("name", ["lora", "lora-mean"])
def test_posterior_mean_ignores_standard_deviation(load_cpu_model, name):
    model = load_cpu_model()
    trainer = Trainer(model, VICTIMS[name].training, "person", [], make_generator())
    snapshot, moments, losses = trainer.take_snapshot(), encode_random_images(model), []
    for deviation in 0, 1:
        moments[:, 1] = deviation
        trainer.restore_snapshot(snapshot)
        losses.append(trainer.step(moments, make_generator()))
    assert (losses[0] == losses[1]) == (name == "lora-mean")


def test_optimizer_reset_equals_new_optimizer(load_cpu_model):
    results = []
    for step_counts, interval in ([4], 2), ([2, 2], 0), ([4], 0):
        model, generator = load_cpu_model(trainable=True), make_generator()
        moments = encode_random_images(model)
        for step_count in step_counts:
            trainer = make_trainer(model, batch_size=1, optimizer_reset_interval=interval)
            for _ in range(step_count):
                trainer.step(moments, generator)
        results.append(torch.cat([weight.flatten() for weight in trainer.weights]))
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])


def test_unchanged_image_is_encoded_once(load_cpu_model, monkeypatch):
    model, generator, calls = load_cpu_model(), make_generator(), []
    encode = model.encode
    monkeypatch.setattr(model, "encode", lambda images: calls.append(1) or encode(images))
    trainer = make_trainer(model, lora_rank=1, batch_size=1)
    image = torch.rand(3, 64, 64, generator=generator)
    for _ in range(2):
        for _ in range(2):
            trainer.step([lambda _: image], generator)
        image[0, 0, 0] = 0
    assert len(calls) == 2


def test_class_images_are_generated_once(load_cpu_model, tmp_path, monkeypatch):
    monkeypatch.setenv("METACLOAK_CACHE", str(tmp_path))
    model = load_cpu_model()

    def encode_class_images(count, class_name="person"):
        training, events = TrainingConfig(class_images=count, sampling_steps=2), []
        operation = ClassImages(model, class_name, training).encode(ProgressTracker())
        moments = torch.stack(run_to_completion(operation, events.append))
        return len(events), moments

    batch_counts, (cold, warm, extended) = zip(*map(encode_class_images, (3, 3, 10)), strict=True)
    assert (batch_counts, len(extended)) == ((1, 0, 1), 10)
    assert torch.equal(cold, warm) and torch.equal(cold, extended[:3])
    assert not torch.equal(extended[0], extended[8])
    next(tmp_path.rglob("0.png")).write_bytes(b"damaged")
    assert torch.equal(encode_class_images(3)[1], cold)
    assert encode_class_images(3, "dog")[0] == 1
