"""The routes. Each route that changes the session responds with its new state."""

import secrets
import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route

from metacloak import InputError, MetaCloakError
from metacloak.files import atomic_write
from metacloak.imaging.writer import FORMATS
from metacloak.web.evaluations import EvaluationKind
from metacloak.web.middleware import AccessControlMiddleware
from metacloak.web.session import Session
from metacloak.web.state import serialize_session
from metacloak.web.task_errors import describe_exception
from metacloak.web.upload_store import ImageRole, Rejection
from metacloak.web.uploads import UploadedImage

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_MEDIA_TYPES = {  # `mimetypes` reads the Windows registry, which may map .js to text/plain
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_REPORT_POLICY = (
    "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'"
)
_MAX_TEXT_BODY_BYTES = 10_000


def make_app(session: Session, secret: str, request_stop: Callable[[], None]) -> Starlette:
    """Return the ASGI application.

    Args:
        session: The state that the routes read and change.
        secret: The first path segment of every route.
        request_stop: Called by the Quit button.
    """
    static_paths = [path for path in _STATIC_DIRECTORY.iterdir() if path.suffix in _MEDIA_TYPES]
    routes = [
        _make_static_route("/", _STATIC_DIRECTORY / "index.html"),
        *(_make_static_route(f"/{path.name}", path) for path in static_paths),
        Route("/state", _get_state),
        Route("/images", _upload_image, methods=["POST"]),
        Route("/images/{id}", _delete_image, methods=["DELETE"]),
        Route("/images/{id}/thumbnail", _get_thumbnail),
        Route("/images/{id}/original", _get_original),
        Route("/images/{id}/protected", _get_protected),
        Route(
            "/rejections", _record_rejection, methods=["POST"], max_body_size=_MAX_TEXT_BODY_BYTES
        ),
        Route("/options", _update_options, methods=["POST"], max_body_size=_MAX_TEXT_BODY_BYTES),
        Route("/face-maps/{name}", _get_face_map),
        Route("/archive", _get_archive),
        Route("/check/report", partial(_get_report, "check")),
        Route("/audit/report", partial(_get_report, "audit")),
        _make_action_route("/estimate", session.advance_estimate),
        _make_action_route("/estimate/restart", session.restart_estimate),
        _make_action_route("/run", session.start_run),
        _make_action_route("/check", session.start_check),
        _make_action_route("/audit/estimate", session.start_audit_estimate),
        _make_action_route("/audit", session.start_audit),
        _make_action_route("/cancel", session.cancel_tasks),
        _make_action_route("/clear", session.clear_subject),
        _make_action_route("/quit", request_stop),
    ]
    handled_errors = MetaCloakError, OSError, ClientDisconnect
    app = Starlette(
        routes=[Mount(f"/{secret}", routes=routes)],
        middleware=[
            Middleware(TrustedHostMiddleware, ["127.0.0.1", "localhost"], www_redirect=False),
            Middleware(AccessControlMiddleware, secret),
        ],
        exception_handlers=dict.fromkeys(handled_errors, _handle_error),
    )
    app.state.session = session
    return app


def _make_static_route(url_path: str, path: Path) -> Route:
    return Route(url_path, lambda _: FileResponse(path, media_type=_MEDIA_TYPES[path.suffix]))


def _make_action_route(url_path: str, action: Callable[[], None]) -> Route:
    async def run_action(request: Request) -> Response:
        action()
        return await _get_state(request)

    return Route(url_path, run_action, methods=["POST"])


async def _get_state(request: Request) -> Response:
    return JSONResponse(serialize_session(_get_session(request)))


async def _upload_image(request: Request) -> Response:
    session = _get_session(request)
    await session.add_file(_get_role(request), _get_filename(request), request.stream())
    return await _get_state(request)


async def _record_rejection(request: Request) -> Response:
    """Store the message for a file that the browser cannot send, so that it survives a reload."""
    message = (await request.body()).decode(errors="replace")
    rejection = Rejection(_get_role(request), _get_filename(request), message)
    _get_session(request).uploads.add_rejection(rejection)
    return await _get_state(request)


async def _delete_image(request: Request) -> Response:
    _get_session(request).remove_image(request.path_params["id"])
    return await _get_state(request)


async def _update_options(request: Request) -> Response:
    try:
        overrides = dict(await request.json())
    except (ValueError, TypeError) as error:
        raise InputError("The options must be a JSON object.") from error
    _get_session(request).update_options(overrides)
    return await _get_state(request)


async def _get_thumbnail(request: Request) -> Response:
    return Response(_get_image(request).thumbnail, media_type="image/png")


async def _get_original(request: Request) -> Response:
    session, image = _get_session(request), _get_image(request)
    output = session.outputs.get(image.id)
    options = output.run.options if output else session.options
    content = await run_in_threadpool(image.render_png, options.max_size, FORMATS[options.format])
    return Response(content, media_type="image/png")


async def _get_protected(request: Request) -> Response:
    output = _get_session(request).outputs.get(_get_image(request).id)
    if output is None:
        raise HTTPException(404, "This photo is not protected yet.")
    if not output.path.exists():
        raise HTTPException(404, f"{output.path.name} has been moved or deleted.")
    media_type = f"image/{output.run.options.format}"
    return FileResponse(output.path, media_type=media_type, filename=output.path.name)


async def _get_face_map(request: Request) -> Response:
    for path in _get_session(request).face_map_directory.glob("*.jpg"):
        if path.name == request.path_params["name"]:
            return FileResponse(path, media_type="image/jpeg")
    raise HTTPException(404, "This image has been removed.")


async def _get_archive(request: Request) -> Response:
    session = _get_session(request)
    paths = set(session.evaluation_inputs.protected_paths)
    if not paths:
        raise HTTPException(404, "There is no protected photo to download.")
    archive_path = session.private_directory / "archive" / f"{secrets.token_hex(8)}.zip"
    await run_in_threadpool(_write_archive, sorted(paths), archive_path)
    return FileResponse(
        archive_path,
        media_type="application/zip",
        filename="protected-photos.zip",
        background=BackgroundTask(archive_path.unlink, missing_ok=True),
    )


def _write_archive(paths: Iterable[Path], archive_path: Path) -> None:
    with atomic_write(archive_path) as file, zipfile.ZipFile(file, "w") as archive:
        for path in paths:
            archive.write(path, path.name)


async def _get_report(kind: EvaluationKind, request: Request) -> Response:
    evaluation = _get_session(request).find_finished_evaluation(kind)
    if not (evaluation and evaluation.report_path):
        raise HTTPException(404, f"No {kind} has finished yet.")
    return FileResponse(
        evaluation.report_path,
        headers={"Content-Security-Policy": _REPORT_POLICY},
        media_type="text/html",
        filename=f"private-{kind}-report.html",
        content_disposition_type="attachment" if "download" in request.query_params else "inline",
    )


def _handle_error(_: Request, exception: Exception) -> Response:
    error = describe_exception(exception)
    if error.kind == "input":
        return PlainTextResponse(error.message, 400)
    return PlainTextResponse(f"{error.message} {error.advice}", 500)


def _get_filename(request: Request) -> str:
    return request.query_params.get("name") or "photo"


def _get_role(request: Request) -> ImageRole:
    return "reference" if request.query_params.get("role") == "reference" else "input"


def _get_session(request: Request) -> Session:
    session: Session = request.app.state.session
    return session


def _get_image(request: Request) -> UploadedImage:
    image = _get_session(request).uploads.find_image(request.path_params["id"])
    if image is None:
        raise HTTPException(404, "This photo has been removed.")
    return image
