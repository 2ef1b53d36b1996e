import socket
import sys
import time
from unittest.mock import Mock

import pytest
import torch
import transformers
from huggingface_hub import constants

from metacloak.errors import InputError, NotFiniteError
from metacloak.metrics import dino
from metacloak.metrics.evaluator import load_evaluator


@pytest.fixture
def save_small_dino(create_snapshot, seeded_rng):
    """The function caches a small random DINOv2, after `edit_weights` modifies its state dict."""

    def save_network(edit_weights=lambda state_dict: None):
        config = transformers.Dinov2Config(
            hidden_size=32, num_hidden_layers=1, num_attention_heads=2
        )
        network, directory = (
            transformers.Dinov2Model(config),
            create_snapshot("facebook/dinov2-small"),
        )
        state_dict = network.state_dict()
        edit_weights(state_dict)
        config.save_pretrained(directory)
        torch.save(state_dict, directory / "pytorch_model.bin")
        return directory

    return save_network


def test_missing_weights_affect_only_their_metrics(save_small_dino, make_image, capfd):
    save_small_dino()
    rng_state = torch.get_rng_state()
    evaluator = load_evaluator(["ims-clip", "dino", "sds", "dino"], [make_image()], "dog")
    assert list(evaluator.sources) == ["dino"]
    assert "facebook/dinov2-small (transformers" in evaluator.sources["dino"]
    assert list(evaluator.unavailable) == ["ims-clip", "sds"]
    assert "hf download openai/clip-vit-base-patch32" in evaluator.unavailable["sds"]
    assert evaluator.score_images([make_image()]) == {"dino": [pytest.approx(1)]}
    assert evaluator.score_images([]) == {"dino": []}
    assert torch.equal(rng_state, torch.get_rng_state())
    assert capfd.readouterr() == ("", "")


def test_scores_do_not_depend_on_batch(save_small_dino, make_image, edge_case_images):
    save_small_dino()
    evaluator = load_evaluator(["dino"], edge_case_images, "dog")
    images = [
        *edge_case_images,
        make_image(4000, 3000),
        *(make_image(seed=seed) for seed in range(7)),
    ]
    expected = [evaluator.score_images([image])["dino"][0] for image in images]
    assert evaluator.score_images(images)["dino"] == pytest.approx(expected, abs=1e-5)
    assert len(set(expected)) == len(images)


def test_unreachable_hub_is_reported_promptly(create_snapshot, monkeypatch, make_image, capfd):
    with socket.socket() as unlistened_socket:
        unlistened_socket.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(
            constants, "ENDPOINT", f"http://127.0.0.1:{unlistened_socket.getsockname()[1]}"
        )
        start_time = time.monotonic()
        evaluator = load_evaluator(["dino"], [make_image()], "dog")
    assert time.monotonic() - start_time < 15
    assert "could not be fetched" in evaluator.unavailable["dino"]
    assert capfd.readouterr() == ("", "")


def test_missing_tensor_is_not_initialized_randomly(save_small_dino, make_image):
    save_small_dino(lambda state_dict: state_dict.pop("layernorm.bias"))
    assert "layernorm.bias" in load_evaluator(["dino"], [make_image()], "dog").unavailable["dino"]


def test_weights_with_code_are_not_executed(save_small_dino, make_image, unsafe_pickle):
    save_small_dino(lambda state_dict: state_dict.update(extra=unsafe_pickle))
    assert "--force-download" in load_evaluator(["dino"], [make_image()], "dog").unavailable["dino"]
    assert not unsafe_pickle.marker_path.exists()


@pytest.mark.parametrize("filename", ["config.json", "pytorch_model.bin", "model.safetensors"])
def test_damaged_file_makes_metric_unavailable(save_small_dino, make_image, filename):
    (save_small_dino() / filename).write_bytes(b"damaged")
    assert filename in load_evaluator(["dino"], [make_image()], "dog").unavailable["dino"]


@pytest.mark.parametrize("error_class", [TypeError, RuntimeError, ValueError])
def test_bug_in_loader_propagates(save_small_dino, make_image, monkeypatch, error_class):
    save_small_dino()
    monkeypatch.setattr(transformers.Dinov2Model, "from_pretrained", Mock(side_effect=error_class))
    with pytest.raises(error_class):
        load_evaluator(["dino"], [make_image()], "dog")


def test_non_finite_score_raises(save_small_dino, make_image):
    save_small_dino(lambda state_dict: state_dict["layernorm.bias"].fill_(torch.nan))
    with pytest.raises(NotFiniteError, match="dino"):
        load_evaluator(["dino"], [make_image()], "dog").score_images([make_image()])


@pytest.mark.parametrize(
    ("name", "module", "packages"),
    [
        ("sds", "deepface.modules.detection", "deepface werkzeug"),
        ("brisque", "piq", "piq"),
        ("clip-iqa", "piq.feature_extractors.clip", "piq"),
    ],
)
def test_missing_extra_gives_install_command(name, module, packages, monkeypatch, make_image):
    monkeypatch.setitem(sys.modules, module, None)
    evaluator = load_evaluator([name], [make_image()], "person")
    assert f"`pip install {packages}`" in evaluator.unavailable[name]
    assert evaluator.score_images([make_image()]) == {}


def test_broken_extra_gives_cause(tmp_path, monkeypatch, make_image):
    (tmp_path / "piq.py").write_text("raise RuntimeError('built for another torch')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "piq", raising=False)
    reason = load_evaluator(["brisque"], [make_image()], "dog").unavailable["brisque"]
    assert "built for another torch" in reason


def test_person_metrics_reject_object_class(make_image):
    names = ["ims-vgg", "vgg-cosine", "liqe"]
    reasons = load_evaluator(names, [make_image()], "teapot").unavailable
    assert reasons == dict.fromkeys(names, "It applies only to people, and the class is 'teapot'.")


def test_invalid_input_is_rejected_before_loading(monkeypatch, make_image):
    monkeypatch.delattr(dino, "load_scorer")
    with pytest.raises(InputError, match=r"Unknown metric 'fid'.*ims-clip"):
        load_evaluator(["dino", "fid"], [make_image()], "dog")
    with pytest.raises(InputError, match="its original"):
        load_evaluator(["dino", "lpips"], [make_image()], "dog")
    with pytest.raises(InputError, match="reference"):
        load_evaluator(["dino"], [], "dog")
