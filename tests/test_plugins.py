import numpy as np
import pytest
from typer.testing import CliRunner

import metacloak
from metacloak import METRICS, InputError, mini
from metacloak.cli.main import app
from metacloak.mini.portraits import subject

FAST_OPTIONS = {"model": "mini", "method": "advdm", "steps": 3, "seed": 0}
WEIGHT = 1


def get_weight():
    return WEIGHT


def compute_brightness(model, batch):
    return (batch.images - batch.originals).mean((1, 2, 3))


def list_changes(image, **options):
    """Protect `image`, and return the distinct changes to its pixel values."""
    result = metacloak.protect(image, **FAST_OPTIONS | options)
    return np.unique(np.asarray(result.photos[0].image, int) - image).tolist()


def test_registered_objective_and_transform_determine_cloak(make_image):
    metacloak.register("objective", "brightness")(compute_brightness)
    metacloak.register("transform", "negative")(lambda image, generator: 1 - image)
    settings = {"objective": "brightness"}
    assert list_changes(make_image(64, 64), settings=settings) == [3]
    settings["extra_transforms"] = "negative"
    assert list_changes(make_image(64, 64), settings=settings) == [-3]


def test_objective_receives_documented_batch_and_sets_its_own_timesteps(make_image):
    batches, unet_timesteps = [], []

    @metacloak.register("objective", "low-noise")
    def compute_low_noise_error(model, batch):
        batches.append(batch)
        noise = batch.noise._replace(timestep=batch.noise.timestep // 4)
        with model.unet.register_forward_pre_hook(lambda _, args: unet_timesteps.append(args[1])):
            return model.compute_denoising_error(model.encode(batch.images), batch.text, noise)

    assert max(list_changes(make_image(80, 64), settings={"objective": "low-noise"})) == 3
    assert unet_timesteps == [batch.noise.timestep // 4 for batch in batches]
    images, originals, text, noise, target = batches[-1]
    assert images.shape == originals.shape == (1, 3, 64, 64)
    assert 0 <= images.min() < images.max() <= 1
    assert 0 < (images - originals).abs().max() <= 2.01 / 255
    assert noise.posterior.shape == noise.epsilon.shape == target.shape == (1, 16, 8, 8)
    assert (text.ndim, noise.timestep.shape) == (3, (1,))


def test_registered_method_changes_preset_settings(make_image):
    metacloak.register("objective", "brightness")(compute_brightness)

    @metacloak.register("method", "mine")
    def get_overrides(settings):
        overrides = {"objective": "brightness", "radius": settings.radius - 9}
        return metacloak.METHODS["advdm"].overrides | overrides

    assert list_changes(make_image(64, 64), method="mine", preset="paper") == [2]


@pytest.mark.parametrize(
    ("overrides", "message"), [(None, "dict of settings, got NoneType"), ({"radios": 1}, "radius")]
)
def test_invalid_method_result_is_rejected(make_image, overrides, message):
    metacloak.register("method", "mine")(lambda settings: overrides)
    with pytest.raises(InputError, match=message):
        metacloak.protect(make_image(), model="mini", method="mine")


def test_identity_metric_can_be_judge(tmp_path):
    def score_images(images, references):
        return [np.mean(image) for image in images]

    clean = subject(1, 3)
    protected = [image.point(lambda value: value + 1) for image in clean]
    settings = {"steps": 1, "pictures": 2, "sampling_steps": 1}
    options = {"model": "mini", "metrics": "mine", "judge": "mine", "seeds": 2, "purify": "none"}
    metacloak.register("metric", "mine")(score_images)
    with pytest.raises(InputError, match="mine"):
        metacloak.audit(clean, protected, tmp_path, settings=settings, **options)
    metacloak.register("metric", "mine", identity=True)(score_images)
    result = metacloak.audit(clean, protected, tmp_path, settings=settings, **options)
    assert result.identity_judge == "mine"


def test_edited_plugin_file_invalidates_earlier_outputs(tmp_path):
    plugin_path = tmp_path / "mine.py"
    arguments = ["--plugin", plugin_path, "protect", mini.SAMPLES / "subject-1/1.png"]
    arguments += ["-o", tmp_path / "out", "--model", "mini", "--method", "advdm", "--steps", "1"]
    arguments += ["--set", "objective=mine"]
    exit_codes = []
    for factor in "1", "1", "-10":
        plugin_path.write_text(
            "import metacloak\n@metacloak.register('objective', 'mine')\n"
            f"def mine(model, batch):\n    return {factor} * batch.images.mean((1, 2, 3))\n"
        )
        result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
        exit_codes.append(result.exit_code)
    assert exit_codes == [0, 0, 1]


def test_version_depends_on_referenced_values(monkeypatch):
    versions = []
    for weight in 1, 1, 2:
        monkeypatch.setitem(globals(), "WEIGHT", weight)
        metacloak.register("metric", "mine")(lambda images, references: [get_weight()])
        versions += METRICS.get_versions(["mine"])
    assert versions[0] == versions[1] != versions[2]


@pytest.mark.parametrize(
    ("kind", "function", "message"),
    [
        ("objective", lambda model, batch: batch.images.round().mean((1, 2, 3)), "gradient"),
        ("objective", lambda model, batch: batch.images.mean(), r"shape \[1\]"),
        ("transform", lambda image, generator: image.detach(), "detached"),
    ],
)
def test_invalid_plugin_output_names_plugin(make_image, kind, function, message):
    metacloak.register(kind, "mine")(function)
    settings = {"objective" if kind == "objective" else "extra_transforms": "mine"}
    with pytest.raises(InputError, match=f"{kind} mine .*{message}"):
        metacloak.protect(make_image(), settings=settings, **FAST_OPTIONS)


@pytest.mark.parametrize(
    ("kind", "name", "identity", "message"),
    [
        ("metric", "sds", False, "built in"),
        ("method", "aspl", False, "built in"),
        ("purifier", "none", False, "built in"),
        ("purifier", "a+b", False, "lower-case"),
        ("purifier", "a", True, "only to a metric"),
        ("loss", "a", False, "Unknown plugin kind"),
    ],
)
def test_register_rejects_invalid_arguments(kind, name, identity, message):
    with pytest.raises(InputError, match=message):
        metacloak.register(kind, name, identity=identity)
