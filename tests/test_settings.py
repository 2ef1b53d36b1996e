import pytest

from metacloak import PRESETS, InputError
from metacloak.config.presets import PREVIOUS_PRESET_SETTINGS
from metacloak.protection.config import ProtectConfig

PAPER = PRESETS["paper"].settings


def test_paper_preset_matches_section_6_1():
    assert (PAPER.round_count, PAPER.steps_per_round, PAPER.radius, PAPER.step_size) == (
        4000,
        6,
        11,
        1,
    )
    assert (PAPER.surrogates, PAPER.surrogates_per_round, PAPER.look_ahead) == (5, 1, 1)
    training = PAPER.training
    assert (training.learning_rate, training.batch_size, training.class_images) == (5e-7, 2, 200)
    assert (PRESETS["paper"].model, PRESETS["standard"].model) == ("sd21", "sd15")


@pytest.mark.parametrize(
    ("steps", "expected"), [(2400, (400, 100, 20)), (7, (2, 1, 1)), (48_000, (8000, 2000, 200))]
)
def test_schedule_scales_with_steps(steps, expected):
    scaled = PAPER.scale_to_steps(steps)
    assert (scaled.round_count, scaled.pool_steps, scaled.training.class_images) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("radius", 0.043),
        ("steps", 0),
        ("step_size", "nan"),
        ("lookahead", 1),
        ("radius.x", 1),
        ("surrogates_per_round", 6),
        ("transforms.blur_kernel", 4),
        ("training.learning_rate", "fast"),
    ],
)
def test_invalid_override_names_its_setting(name, value):
    with pytest.raises(InputError, match=name.split(".")[-1]):
        PAPER.apply_overrides({name: value})


def test_nested_override_changes_only_its_keys():
    standard = PRESETS["standard"].settings
    changed = standard.apply_overrides({"upload": {"min_quality": 40}})
    assert changed == standard.apply_overrides({"upload.min_quality": 40}) != standard


def test_override_without_group_suggests_full_names():
    with pytest.raises(InputError, match=r"transforms\.min_crop or upload\.min_crop"):
        PAPER.apply_overrides({"min_crop": 1})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"denoising", "shift", "identity"}),
        ({"class_name": "dog"}, {"denoising", "shift"}),
        ({"colour_bound": 0.06}, {"denoising", "shift"}),
        ({"model": "mini"}, {"denoising", "shift", "portrait-identity"}),
        ({"model": "mini", "class_name": "dog"}, {"denoising", "shift"}),
        ({"model": "mini", "face_model": "a.onnx"}, {"denoising", "shift", "identity"}),
        ({"model": ["mini", "sd15"]}, {"denoising", "shift", "identity"}),
        ({"preset": "paper"}, {"denoising"}),
    ],
)
def test_objectives_follow_class_and_models(options, expected):
    assert set(ProtectConfig.from_options(options).cloak.settings.terms) == expected


def test_upgrade_overrides_give_cache_key_of_previous_standard():
    overrides = {"objectives.identity.weight": 0, "objectives.shift.weight": 0}
    overrides |= {"budget.level": 1, "budget.grain": 0.4}
    actual = PRESETS["standard"].settings.apply_overrides(overrides).get_cache_key_fields()
    expected = PREVIOUS_PRESET_SETTINGS["standard"].model_dump(exclude_defaults=True)
    assert repr(actual) == repr(expected)
