"""Changes to the images and options between runs, with the real API in this process."""

import io
import zipfile

import pytest

from metacloak import Progress
from metacloak.web import batches
from metacloak.web.estimates import PresetComparison

FAST_SETTINGS = {"upload.zoom": False, "pool_steps": 1, "training.class_images": 0}


@pytest.fixture(autouse=True)
def use_fast_settings(session):
    session.server_options |= {"steps": 2, "settings": FAST_SETTINGS}


def read_outputs(session):
    return {path: path.read_bytes() for path in session.output_directory.glob("*/*")}


def list_cloaked_names(results):
    return [[p.path.name for p in result.photos if not p.done_before] for result in results]


def list_archive_names(client):
    return zipfile.ZipFile(io.BytesIO(client.get("archive").content)).namelist()


def test_run_cloaks_only_added_image(client, session, upload_file, run_protection):
    upload_file("b.jpg")
    run_protection()
    earlier_outputs = read_outputs(session)
    assert list_archive_names(client) == ["b.png"]
    added, finished = upload_file("a.jpg", seed=1)["images"]
    assert added["is_pending"] and added["output"] is None
    assert not finished["is_pending"] and finished["output"]["name"] == "b.png"
    assert list_cloaked_names(run_protection()) == [["a.png"]]
    assert earlier_outputs.items() < read_outputs(session).items()
    assert list_archive_names(client) == ["a.png", "b.png"]

    [output_content, _] = read_outputs(session).values()
    [notice] = upload_file("c.png", output_content, role="reference")["reference_notices"]
    assert notice == "c.png is cloaked. A reference must be an original."


@pytest.mark.parametrize("restart", [False, True])
def test_interrupted_batch_resumes_before_added_image(
    client, session, upload_file, run_protection, execute_task, restart_session, restart
):
    upload_file("b.jpg")
    assert not run_protection(cancel_stage="writing")
    if restart:
        restart_session()
        upload_file("b.jpg")
    assert upload_file("a.jpg", seed=1)["plan"] == {"resumed_count": 1, "restarted_count": 0}
    assert client.post("run").json()["run"]["batch_sizes"] == [1, 1]
    resumed, added = (run.task for run in session.unfinished_runs)
    assert added.prerequisite is resumed
    assert list_cloaked_names(map(execute_task, [resumed, added])) == [["b.png"], ["a.png"]]
    assert resumed.notices and not added.notices
    assert client.get("state").json()["plan"]["resumed_count"] == 0


def test_estimate_counts_only_remaining_work_after_resume(
    client, session, upload_file, execute_task, finish_comparison, monkeypatch
):
    monkeypatch.setattr(batches, "RECORD_INTERVAL_SECONDS", 0)
    session.server_options["steps"] = 10
    upload_file("b.jpg")
    client.post("run")
    task = session.current_run.task
    execute_task(task, lambda event: event.stage == "crafting" and event.fraction > 0.5)
    upload_file("a.jpg", seed=1)
    finish_comparison(PresetComparison(2, {"standard": 1}, {}))
    added_seconds = execute_task(session.estimate_task).forecasts[1].seconds
    (interrupted_batch,) = batches.read_interrupted_batches()
    assert interrupted_batch.seconds_left > task.progress.seconds_left  # it prepares again
    expected_seconds = interrupted_batch.seconds_left + added_seconds
    assert client.get("state").json()["estimate"]["seconds"] == expected_seconds

    session.run_estimate.batch_seconds[1] = 240
    client.post("run")
    session.current_run.task.record_event(Progress("crafting", 0.5, seconds_left=60))
    assert client.get("state").json()["run"]["time_left"] == "5 min"


def test_plan_reports_invalidated_checkpoint(client, upload_file, run_protection):
    upload_file("a.jpg")
    image = upload_file("b.jpg", seed=1)["images"][1]
    run_protection(cancel_stage="crafting")
    plans = [
        client.delete(f"images/{image['id']}").json()["plan"],
        upload_file("b.jpg", seed=1)["plan"],
        client.post("options", json={"class_name": "dog"}).json()["plan"],
        client.post("options", json={"class_name": "person"}).json()["plan"],
    ]
    counts = [(plan["resumed_count"], plan["restarted_count"]) for plan in plans]
    assert counts == [(0, 1), (2, 0), (0, 2), (2, 0)]


def test_session_never_deletes_saved_files(client, session, upload_file, run_protection):
    path = f"images/{upload_file('a.jpg')['images'][0]['id']}"
    run_protection()
    [first_output] = read_outputs(session).values()
    assert client.post("options", json={"class_name": "dog"}).json()["images"][0]["is_pending"]
    assert client.get(f"{path}/protected").content == first_output
    run_protection()
    assert client.get(f"{path}/protected").content != first_output

    assert client.delete(path).is_success and client.delete(path).is_success
    upload_file("a.jpg", seed=1)
    assert list_cloaked_names(run_protection()) == [["a-2.png"]]
    client.post("clear")
    assert len(read_outputs(session)) == 3 and first_output in read_outputs(session).values()


def test_run_skips_moved_output(client, session, upload_file, run_protection, tmp_path):
    image = upload_file("a.jpg")["images"][0]
    run_protection()
    [path] = read_outputs(session)
    path.rename(tmp_path / "moved.png")
    assert client.get(f"images/{image['id']}/protected").status_code == 404
    assert upload_file("b.jpg", seed=1)["images"][0]["output"]["is_missing"]
    run_protection()
    assert list_archive_names(client) == ["b.png"]
