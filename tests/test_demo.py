import socket
from statistics import fmean

import pytest

import metacloak
from metacloak import InputError


def test_demo_runs_default_audit_offline(tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("opened a connection"))
    fractions = []
    result = metacloak.demo(tmp_path, on_progress=lambda event: fractions.append(event.fraction))
    assert fractions == sorted(fractions) and fractions[-1] == 1
    for trial in result.trials:
        assert trial.finding.recognised_clean.mean > 0.7
        assert min(min(run.scores["mini-face"]) for run in trial.clean.runs) > 0.5
    assert fmean(trial.finding.identity_drop.mean for trial in result.trials) > 0.05
    assert fmean(trial.finding.quality_drop.mean for trial in result.trials) > 0.05
    assert all(0 < image.largest_change <= 11 for image in result.photos)

    directories = tmp_path / "clean", tmp_path / "protected", tmp_path
    assert metacloak.audit(*directories, model="mini", dry_run=True).training_count == 0
    default_audit = metacloak.audit(*directories, model="mini")
    assert (default_audit.verdict, default_audit.trials) == (result.verdict, result.trials)


@pytest.mark.parametrize("name", ["clean/1.png", "protected/1.png"])
def test_demo_does_not_replace_other_images(tmp_path, make_image, name):
    (tmp_path / name).parent.mkdir()
    make_image().save(tmp_path / name)
    with pytest.raises(InputError, match="not the demo's"):
        metacloak.demo(tmp_path)
