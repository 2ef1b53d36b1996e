"""A Hugging Face hub on loopback, with the endpoints that `metacloak.hub` uses."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants


class HubServer(ThreadingHTTPServer):
    def __init__(self, cache_directory):
        super().__init__(("127.0.0.1", 0), HubRequestHandler)
        self.url, self.cache_directory = f"http://127.0.0.1:{self.server_port}", cache_directory
        self.commits, self.requests = {}, []
        self.overrides = {}
        """The body for URL paths that end with the key. None stalls, and an int is a status."""
        self.stopped = threading.Event()

    def add_commit(self, repository, files):
        """Make `files`, a dict or a directory, the latest commit. Return its snapshot directory."""
        if not isinstance(files, dict):
            paths = [path for path in files.rglob("*") if path.is_file()]
            files = {path.relative_to(files).as_posix(): path.read_bytes() for path in paths}
        commits = self.commits.setdefault(repository, {})
        commit = hashlib.sha1(repr([*commits]).encode()).hexdigest()
        commits[commit] = files
        name = f"models--{repository.replace('/', '--')}"
        return self.cache_directory / name / "snapshots" / commit

    def list_downloads(self):
        """Return the repository path of each downloaded file."""
        paths = [path for method, path in self.requests if method == "GET"]
        return [path.split("/", 5)[5] for path in paths if "/resolve/" in path]


class HubRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.requests.append((self.command, path))
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(\w+))?", path)
        match = listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/(\w+)/(.+)", path)
        body, headers = 404, {}
        if match and (commits := self.server.commits.get(match[1])):
            commit = match[2] or [*commits][-1]
            if commit not in commits:
                headers = {"X-Error-Code": "RevisionNotFound"}
            elif listing:
                siblings = [describe_file(*item) for item in commits[commit].items()]
                body = json.dumps({"id": match[1], "sha": commit, "siblings": siblings}).encode()
            else:
                body = commits[commit][match[3]]
                headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}
        for suffix, override in self.server.overrides.items():
            if path.endswith(suffix):
                body = override
        if body is None:
            self.server.stopped.wait(20)
            return
        status, body = (body, b"") if isinstance(body, int) else (200, body)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def describe_file(name, content):
    lfs = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest(), "pointerSize": 1}
    return {"rfilename": name, "size": len(content), "lfs": None if ".json" in name else lfs}


@contextmanager
def serve_hub(cache_directory, monkeypatch):
    """Point the hub client at a new `HubServer` and at `cache_directory`."""
    with HubServer(cache_directory.resolve()) as server:
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache_directory),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": constants.DEFAULT_ETAG_TIMEOUT,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.stopped.set()
            server.shutdown()
