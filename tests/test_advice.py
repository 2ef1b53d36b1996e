import pytest

from metacloak import PRESETS, advice
from metacloak.cost import estimates
from metacloak.cost.throughput import Throughput
from metacloak.protection.config import ProtectConfig


def set_seconds_per_teraflop(monkeypatch, seconds):
    throughput = Throughput(seconds / 1e12, 0, 0, 0)
    monkeypatch.setattr(estimates, "measure_throughput", lambda *_: throughput)


def test_estimate_preset_seconds_follows_the_work(monkeypatch):
    set_seconds_per_teraflop(monkeypatch, 8)
    seconds = advice.estimate_preset_seconds(4, "cpu")
    assert sorted(seconds, key=seconds.get) == list(PRESETS)
    assert seconds["standard"] == pytest.approx(8 * 5200, rel=0.3)  # TFLOP, at 8 s each


@pytest.mark.parametrize(
    ("options", "seconds_per_teraflop", "expected"),
    [({}, 8, True), ({}, 0.02, False), ({"model": "mini"}, 8, False)],
)
def test_is_impractical_depends_on_device_and_model(
    monkeypatch, options, seconds_per_teraflop, expected
):
    set_seconds_per_teraflop(monkeypatch, seconds_per_teraflop)
    config = ProtectConfig.from_options({"device": "cpu", **options}).cloak
    assert advice.is_impractical(config, 4) == expected


@pytest.mark.parametrize(
    ("standard", "laptop", "expected"),
    [(3600, 9, "standard"), (3601, 900, "laptop"), (90000, 4000, "instant")],
)
def test_recommend_preset_chooses_the_strongest_within_an_hour(standard, laptop, expected):
    seconds = {"standard": standard, "laptop": laptop, "instant": 9}
    assert advice.recommend_preset(seconds) == expected
    assert (advice.describe_alternatives(seconds) is None) == (expected == "standard")
