import pytest

from metacloak import VICTIMS, InputError
from metacloak.cache import compute_digest
from metacloak.config.victims import build_victim_config

RELEASED_DIGESTS = {
    "lora": "a1b57ba475c873ee144612a893db7dce",
    "dreambooth": "fc09215d2056a12a064b7cd0a6c82b84",
    "textual-inversion": "010ecd34c4d2f78965d5b2169b7ffb2e",
    "diffusers": "400adc1b968618ee63d971e21684382b",
    "kohya": "2700ad3fb7e74657ade10096252c2184",
    "replicate": "19f8f462555be1b31df28dba42b38988",
    "replicate-lora": "88400724399e7f774791a79ec41c9947",
}
"""Of each victim's cache key fields in version 0.1.0."""


def test_cache_key_changes_exactly_where_definition_did():
    unchanged_names = {
        name
        for name, digest in RELEASED_DIGESTS.items()
        if compute_digest(VICTIMS[name].get_cache_key_fields(trains=True)) == digest
    }
    assert unchanged_names == {"lora", "dreambooth", "kohya"}


@pytest.mark.parametrize(
    "overrides",
    [
        {"fixed_crop": True},
        {"training.posterior_mean": True},
        {"training.prompt_templates": True},
        {"training.token_learning_rate": 1e-4},
        {"training.optimizer_reset_interval": 3},
    ],
)
def test_new_field_changes_cache_key_of_training_only(overrides):
    default, changed = VICTIMS["lora"], build_victim_config("lora", None, False, overrides)
    assert changed.get_cache_key_fields(True) != default.get_cache_key_fields(True)
    assert changed.get_cache_key_fields(False) == default.get_cache_key_fields(False)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("textual-inversion", {"training.token_learning_rate": 1e-4}),
        ("lora", {"training": {"adam_8bit": True, "optimizer_reset_interval": 3}}),
    ],
)
def test_conflicting_training_fields_are_rejected(name, overrides):
    with pytest.raises(InputError, match=r"token_learning_rate|optimizer_reset_interval"):
        build_victim_config(name, None, False, overrides)
