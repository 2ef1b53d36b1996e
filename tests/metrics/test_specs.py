from pathlib import Path

import pytest

from metacloak.config.subject_class import is_person
from metacloak.errors import InputError
from metacloak.metrics.specs import (
    METRICS,
    make_plugin_metric,
    split_metric_names,
    validate_metric_names,
)
from metacloak.registry import resolve_function


@pytest.mark.parametrize(
    "name", ["person", "MAN", " Woman ", "face", "young girl", "man with a dog", "human-face"]
)
def test_is_person_accepts_people(name):
    assert is_person(name)


@pytest.mark.parametrize("name", ["dog", "", "snowman", "baby elephant", "toy with a face", "猫"])
def test_is_person_rejects_objects(name):
    assert not is_person(name)


@pytest.mark.parametrize("name", METRICS)
def test_metric_has_loader_and_row_in_manual(name):
    for class_name in "person", "dog":
        assert callable(resolve_function(METRICS[name].get_backend(class_name).loader))
    assert f"| `{name}`" in (Path(__file__).parents[2] / "docs" / "metrics.md").read_text("utf-8")


def test_source_changes_only_with_definition(monkeypatch):
    """The texts without a definition are those in the stage keys of version 0.1.0."""
    monkeypatch.setattr("importlib.metadata.version", lambda library: "1.0")
    sources = {name: spec.backend.get_source() for name, spec in METRICS.items()}
    changed = {name for name, source in sources.items() if source.endswith(", definition 2")}
    assert changed == {"sds", "ims-vgg", "clip-iqa", "brisque"}
    assert {sources[name] for name in sources.keys() - changed} == {
        "facebook/dinov2-small (transformers 1.0)",
        "openai/clip-vit-base-patch32 (transformers 1.0)",
        "retinaface.pth and vgg_face_weights.pth (deepface 1.0)",
        "LIQE.pt (transformers 1.0)",
        "the miniature's bundled judges",
    }


def test_lpips_is_valid_name_outside_sample_metrics():
    names = validate_metric_names(("lpips", "dino"))
    assert split_metric_names(names) == (("dino",), True)
    assert split_metric_names(["dino"]) == (("dino",), False)
    with pytest.raises(InputError, match=r"'fid'.*lpips"):
        validate_metric_names(("fid",))
    METRICS.plugins["lpips"] = make_plugin_metric("lpips", "", print, "version")
    assert split_metric_names(names) == (names, False)


def test_plugin_metric_kind_follows_identity():
    assert make_plugin_metric("own", "", print, "version").kind == "quality"
    assert make_plugin_metric("own", "", print, "version", identity=True).kind == "identity"
