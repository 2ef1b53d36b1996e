"""The routes, with tasks whose results the tests set."""

import io

import pytest
from face_models import draw_portrait
from PIL import Image

from metacloak import InputError
from metacloak.web import upload_store, uploads
from metacloak.web.task_errors import describe_exception
from metacloak.web.worker_process import TaskResult

ORIGIN = "http://127.0.0.1:8000"


def list_stored_names(session):
    return sorted(path.name for path in session.private_directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("path", ["/", "/state", "/secre/state", "/secrets/state", "/é/state"])
def test_middleware_rejects_path_without_secret(client, path):
    response = client.get(ORIGIN + path)
    assert response.status_code == 403 and "/secret" not in response.text


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "other.test"},
        {"host": "127.0.0.1.other.test:8000"},
        {"origin": "http://other.test"},
        {"origin": "http://127.0.0.1:8001"},
        {"origin": "null"},
        {"sec-fetch-site": "same-site"},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"},
    ],
)
def test_middleware_rejects_other_host_or_origin(client, upload_file, session, headers):
    path = f"images/{upload_file('a.jpg')['images'][0]['id']}"
    assert client.get(f"{path}/original", headers=headers).status_code in (400, 403)
    assert client.delete(path, headers=headers).status_code in (400, 403)
    assert list_stored_names(session) == ["a.jpg"]
    assert client.delete(path, headers={"origin": ORIGIN}).is_success
    assert not list_stored_names(session)


def test_middleware_allows_navigation_but_not_frame(client):
    cross_site = {"sec-fetch-site": "cross-site"}
    assert client.get("", headers=cross_site | {"sec-fetch-dest": "document"}).is_success
    assert client.get("", headers=cross_site | {"sec-fetch-dest": "iframe"}).status_code == 403


@pytest.mark.parametrize(
    ("name", "expected_stored_name"),
    [
        ("../../up.jpg", "_.._up.jpg"),
        ("C:\\a\\b.jpg", "C__a_b.jpg"),
        ('a"\r\nb\0.jpg', "a___b_.jpg"),
        ("..", "photo"),
        ("CON.jpg", "_CON.jpg"),
        ("写真 #1 100%.JPG", "写真 #1 100%.JPG"),
        ("é" * 300 + ".jpg", "é" * 100 + ".jpg"),
    ],
)
def test_upload_sanitizes_only_stored_name(upload_file, session, name, expected_stored_name):
    assert upload_file(name)["images"][0]["name"] == name
    stored_names = [path.name for path in session.private_directory.glob("originals/*/*")]
    assert stored_names == [expected_stored_name]


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.mp4", b"film", "a.mp4 is a video, which cannot be protected."),
        ("a.dng", b"raw", "a.dng is a RAW file, which cannot be protected."),
        ("a.xmp", b"<x/>", "a.xmp is not a photo."),
        ("a?.jpg", b"", "a?.jpg cannot be read: the file is empty."),
        ("a.pdf", b"%PDF", "a.pdf cannot be read: it is not a JPEG"),
        ("a.heic", b"\0\0\0\x18ftypheic", "a.heic cannot be read: HEIC needs"),
        (".a.jpg.icloud", b"bplist00", "a.jpg is in iCloud, not on this computer."),
    ],
)
def test_upload_rejects_unusable_file(
    upload_file, session, monkeypatch, name, content, expected_message
):
    upload_file("good.jpg")
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)
    [message] = upload_file(name, content)["unprotected"]
    assert message.startswith(expected_message)
    assert list_stored_names(session) == ["good.jpg"]


@pytest.mark.parametrize(
    ("module", "limit_name"),
    [
        (uploads, "MAX_FILE_BYTES"),
        (upload_store, "MAX_TOTAL_BYTES"),
        (upload_store, "MAX_IMAGE_COUNT"),
    ],
)
def test_upload_enforces_limit_until_it_fits(upload_file, session, monkeypatch, module, limit_name):
    upload_file("a.jpg")
    with monkeypatch.context() as patch:
        patch.setattr(module, limit_name, 1)
        assert upload_file("b.jpg", seed=1)["unprotected"][0].startswith("b.jpg ")
    assert list_stored_names(session) == ["a.jpg"]
    assert not upload_file("b.jpg", seed=1)["unprotected"]


def test_upload_reports_each_duplicate(client, upload_file, session):
    image_id = upload_file("a.jpg")["images"][0]["id"]
    upload_file("a.jpg", seed=1)
    upload_file("a.jpg")
    assert upload_file("b.jpg")["duplicates"] == [
        "b.jpg is the same file as a.jpg, so only that one is used.",
        "Added more than once, and used once: a.jpg.",
    ]
    assert list_stored_names(session) == ["a-2.jpg", "a.jpg"]
    assert not client.delete(f"images/{image_id}").json()["duplicates"]


def test_rejection_is_deleted_when_its_name_is_added(client, upload_file):
    upload_file("a.jpg", b"")
    upload_file(".b.jpg.icloud", b"bplist00")
    client.post("rejections", params={"name": "c.jpg"}, content="c.jpg could not be opened.")
    assert len(upload_file("a.mov", b"video")["unprotected"]) == 4
    for seed, name in enumerate(["a.jpg", "b.jpg", "c.jpg"]):
        messages = upload_file(name, seed=seed)["unprotected"]
    assert messages == ["a.mov is a video, which cannot be protected."]


def test_image_cannot_be_both_input_and_reference(upload_file):
    upload_file("a.jpg")
    upload_file("b.jpg", seed=1, role="reference")
    upload_file("c.jpg", role="reference")
    state = upload_file("d.jpg", seed=1)
    assert [image["name"] for image in state["images"] + state["references"]] == ["a.jpg", "b.jpg"]
    assert state["reference_notices"][0].startswith("c.jpg is one of the photos to protect.")
    assert state["unprotected"][0].startswith("d.jpg is a reference photo.")


def test_original_is_upright_resized_and_not_cached(client, upload_file):
    image, exif, file = draw_portrait(size=(80, 64)), Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    image.save(file, "PNG", exif=exif)
    [entry] = upload_file("a.png", file.getvalue())["images"]
    response = client.get(f"images/{entry['id']}/original")
    upright = image.transpose(Image.Transpose.ROTATE_270)
    assert Image.open(io.BytesIO(response.content)).tobytes() == upright.tobytes()
    assert response.headers["cache-control"] == "no-store"
    client.post("options", json={"max_size": 40})
    assert Image.open(io.BytesIO(client.get(response.url).content)).size == (32, 40)


def test_option_change_cancels_estimate(client, upload_file, session, finish_comparison):
    upload_file("a.jpg")
    finish_comparison()
    first_task = session.estimate_task
    assert client.post("options", json={"preset": "quick"}).json()["estimate"] is None
    finish_comparison()
    assert first_task.is_cancel_requested
    assert session.estimate_task.function.args[-1]["preset"] == "quick"


@pytest.mark.parametrize(
    "body", ['{"preset": "paper"}', '{"model": "other"}', '{"max_size": 1}', "[1]", "{"]
)
def test_options_route_rejects_invalid_body(client, body):
    response = client.post("options", content=body)
    assert response.status_code == 400 and "`" not in response.text


def test_run_locks_session_until_it_fails(client, upload_file, session):
    assert client.post("run").status_code == 400
    path = f"images/{upload_file('a.jpg')['images'][0]['id']}"
    assert client.post("run").is_success
    actions = "run", "clear", "check", "audit", "audit/estimate", "estimate/restart"
    responses = [*map(client.post, actions), client.delete(path)]
    assert {response.status_code for response in responses} == {400}
    files = "archive", "check/report", "audit/report", f"{path}/protected"
    assert {client.get(file).status_code for file in files} == {404}
    assert upload_file("b.jpg", seed=1)["unprotected"][0].startswith("b.jpg came after the run")

    error = InputError(f"{session.uploads.inputs[0].path} is too long.", hint="Set `max_size`.")
    session.current_run.task.result = TaskResult("failed", error=describe_exception(error))
    state = client.get("state").json()
    assert state["run"]["error"]["message"] == "a.jpg is too long." and not state["needs_estimate"]
    assert client.post("clear").is_success and not list_stored_names(session)
