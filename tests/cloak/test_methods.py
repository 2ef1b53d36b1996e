import numpy as np
import pytest
import torch
from skimage.color import rgb2luv

import metacloak
from metacloak import METHODS, PRESETS, InputError
from metacloak.cloak.objectives import ObjectiveGradient
from metacloak.diffusion.model import LatentDiffusionModel
from metacloak.diffusion.trainer import Trainer
from metacloak.imaging.transforms import make_training_tensor
from metacloak.mini.portraits import subject
from metacloak.protection.config import ProtectConfig

IMAGE = subject(1, 1, 72)[0]


def resolve_options(**options):
    return ProtectConfig.from_options(options).cloak


def make_fast_options(method, **options):
    settings = {
        "training.sampling_steps": 2,
        "training.class_images": 1,
        "pool_steps": min(2, resolve_options(method=method).settings.pool_steps),
    }
    options |= {"model": "mini", "method": method, "steps": 6, "seed": 0}
    return options | {"settings": settings}


@pytest.mark.parametrize("method", METHODS)
def test_method_is_bounded_repeatable_and_improves_its_objective(load_cpu_model, method):
    is_recoloring = method == "recoloradv"
    options = make_fast_options(
        method, **{"colour_bound": 0.02} if is_recoloring else {"radius": 4}
    )
    result, repeated_result = (metacloak.protect(IMAGE, **options) for _ in range(2))
    protected = result.photos[0].image
    assert protected.size == IMAGE.size
    assert protected.tobytes() == repeated_result.photos[0].image.tobytes()
    if is_recoloring:
        assert 0.01 < (np.abs(rgb2luv(protected) - rgb2luv(IMAGE)) / [100, 200, 200]).max() < 0.0201
    else:
        assert np.abs(np.asarray(protected, int) - IMAGE).max() == 4

    model = load_cpu_model()
    objective = ObjectiveGradient(model, result.settings.objective, result.settings.target)
    text = model.embed_prompts(["a photo of sks person"])
    noise = model.sample_noise(8, torch.Generator().manual_seed(1))
    clean, cloaked = (
        make_training_tensor(image, 64).expand(8, -1, -1, -1) for image in (IMAGE, protected)
    )
    shifted = clean + (cloaked - clean).roll((7, 13), (2, 3))
    clean_value, shifted_value, cloaked_value = (
        objective.compute_value(images, clean, text, *noise).mean()
        for images in (clean, shifted, cloaked)
    )
    assert cloaked_value > clean_value
    if not is_recoloring:  # a shifted recoloring adds edges, which raise the error
        assert cloaked_value > shifted_value


def test_aspl_is_paper_without_meta_learning_and_transforms():
    settings = PRESETS["paper"].settings
    for name in "no-meta", "no-transforms":
        settings = METHODS[name].build_settings(settings)
    own_settings = {"steps": 300, "training": {"batch_size": 1, "optimizer_reset_interval": 3}}
    assert settings.apply_overrides(own_settings) == resolve_options(method="aspl").settings


@pytest.mark.parametrize(
    ("method", "expected_sources"),
    [
        ("aspl", ["reference"] * 3 + ["protected"] * 3),
        ("fsmg", ["reference"] * 2),
        ("ace", ["original"] * 2 + ["protected"] * 10),
    ],
)
def test_surrogate_trains_on_expected_images(monkeypatch, make_image, method, expected_sources):
    images = {"original": make_image(64, 64), "reference": make_image(64, 64, 1)}
    tensors = {name: make_training_tensor(image, 64) for name, image in images.items()}
    sources = []

    def record_source(_, samplers, generator):
        view = samplers[0](generator)
        matches = (name for name, tensor in tensors.items() if torch.equal(view, tensor))
        sources.append(next(matches, "protected"))

    monkeypatch.setattr(Trainer, "step", record_source)
    uses_reference = "reference" in expected_sources
    options = make_fast_options(method, reference=images["reference"] if uses_reference else None)
    result = metacloak.protect(images["original"], **options)
    assert sources == expected_sources
    assert not any("reference" in warning for warning in result.warnings)
    if uses_reference:
        sources.clear()
        result = metacloak.protect(images["original"], **make_fast_options(method))
        assert sources == [name.replace("reference", "original") for name in expected_sources]
        assert any("reference" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "fawkes"}, "Choose from: metacloak"),
        ({"method": "mist", "preset": "strong"}, "`steps`"),
        ({"method": "mist", "reference": "others"}, "no `reference`"),
        ({"method": "easpl", "model": "sd15"}, "one model is aspl"),
        ({"method": "recoloradv", "radius": 8}, "`colour_bound`"),
        ({"settings": {"objective": "nope"}}, "denoising, mist"),
        ({"format": "gif"}, "format"),
    ],
)
def test_inapplicable_option_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        resolve_options(**options)


def test_mist_embeds_generic_prompt(monkeypatch):
    prompts, embed_prompts = [], LatentDiffusionModel.embed_prompts

    def record_prompts(model, texts):
        prompts.extend(texts)
        return embed_prompts(model, texts)

    monkeypatch.setattr(LatentDiffusionModel, "embed_prompts", record_prompts)
    metacloak.protect(IMAGE, model="mini", method="mist", steps=1)
    assert prompts[0] == "a photo"


def test_pid_starts_over_whole_radius(make_image):
    image = make_image(64, 64)
    result = metacloak.protect(image, model="mini", method="pid", steps=1, radius=16, seed=0)
    changes = np.asarray(result.photos[0].image, int) - image
    assert np.abs(changes).mean() == pytest.approx(8, abs=1)


def test_easpl_defaults_to_three_models():
    assert resolve_options(method="easpl").model_names == ("sd14", "sd15", "sd21")
