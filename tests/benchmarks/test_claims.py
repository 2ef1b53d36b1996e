import json

import claims
import pytest
from scenes import make_scene
from study import DREAMBOOTH, LORA, STANDARD, ExperimentConfig
from verify import verify_claims

from metacloak.faces.haar import find_faces
from metacloak.mini.portraits import subject


def test_claims_compare_effects_with_their_targets():
    scores = {  # clean, paper and standard
        "untouched": (0.8, 0.4, 0.4),
        "jpeg": (0.8, 0.6, 0.48),
        "social": (0.8, 0.6, 0.56),
        "crop": (0.4, 0.2, 0.3),
        "far": (0.5, 0, 0.35),
        "group": (0.5, 0, 0.4),
    }
    measurements = {
        f"{trial}/{cloak}/score": score
        for trial, row in scores.items()
        for cloak, score in zip(("clean", "paper", "standard"), row, strict=True)
    }
    measurements |= {"look/paper/ssim": 0.8, "look/standard/ssim": 0.91}
    measurements |= {"look/paper/psnr": 28, "look/standard/psnr": 30.9}
    actual = list(claims.iter_claims([measurements]))
    assert [claim.is_met for claim in actual] == [1, 1, 1, 0, 0, 0, 1, 0, 1, 0]
    assert actual[1].measured == "20% against 50%; gap -30%"


def test_far_scene_has_face_of_one_third_height_inside_crop_box():
    image, (left, top, right, bottom) = make_scene(1, "far", 64)[1]
    (face,) = find_faces(image)
    assert face.side / image.height == pytest.approx(1 / 3, rel=0.15)
    assert left < face.x < right and top < face.y < bottom


def test_verify_result_holds_only_settings_and_means(tmp_path, edited_mini):
    directory = tmp_path / "private name"
    directory.mkdir()
    for index, image in enumerate(subject(1, 16, 128)):
        image.save(directory / f"secret-{index}.png")
    overrides = {"steps": 2, "pictures": 2, "sampling_steps": 2, "training.class_images": 0}
    model = str(edited_mini())
    experiment = ExperimentConfig(tmp_path / "work", "cpu", model, model)
    victims = (victim.apply_overrides(overrides) for victim in (LORA, DREAMBOOTH))
    config = claims.ComparisonConfig(
        experiment, *victims, 2, [], standard=STANDARD.scale_to_steps(2)
    )
    result, tables = verify_claims(config, [directory])
    assert not any(word in json.dumps(result) for word in ("private", "secret", tmp_path.name))
    assert list(result) == [
        *("format", "versions", "device", "surrogate", "target", "standard", "lora"),
        *("dreambooth", "paper_steps", "seeds", "cost", "subjects"),
    ]
    (means,) = result["subjects"]
    assert all(isinstance(value, float) for value in means.values())
    assert means["look/standard/psnr"] > 30 and "PSNR" in tables
