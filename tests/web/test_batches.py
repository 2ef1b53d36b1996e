from types import SimpleNamespace

import pytest

import metacloak
from metacloak import Progress
from metacloak.web import batches


def test_interrupted_batch_records_remaining_and_preparation_time(tmp_path, monkeypatch):
    monkeypatch.setenv("METACLOAK_CACHE", str(tmp_path))
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(batches, "time", SimpleNamespace(monotonic=lambda: clock.seconds))

    def protect_until_interrupted(*_, on_progress, **__):
        for stage, seconds in ("reading", 2), ("loading", 500), ("preparing", 7), ("crafting", 30):
            on_progress(Progress(stage, device="cpu"))
            clock.seconds += seconds
        on_progress(Progress("crafting", 0.5, seconds_left=30, device="cpu"))
        raise KeyboardInterrupt

    monkeypatch.setattr(metacloak, "protect", protect_until_interrupted)
    batch = batches.Batch("options", ["image"], ["image"])
    with pytest.raises(KeyboardInterrupt):
        batches.run_batch(batch, [], tmp_path, tmp_path, {}, lambda _: None)
    assert batches.read_interrupted_batches() == [batch._replace(seconds_left=39, device="cpu")]
