"""A stand-in for the Hugging Face Hub on loopback, with a cache of its own.

with StandInHub(tmp_path / "home") as hub:
    hub.publish("owner/name", folder_or_dict_of_files)
    ...  # this process now talks to it, and so do the processes that it starts
    assert "config.json" in hub.fetched
"""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import close_session, constants


class StandInHub:
    TOKEN = "hf_stand_in"  # opens gated repositories

    def __init__(self, home):
        self.home = Path(home)
        self.cache = self.home / "hub"
        self.requests = []  # the path of every request
        self.fetched = []  # the name of every file whose content was sent
        self.down = False  # when set, it hangs up on every request
        self.busy = []  # statuses to answer with, one a request, before it works again
        self._commits = {}  # (repo, branch or commit) -> (commit, files)
        self._gated = set()
        self._patch = pytest.MonkeyPatch()

    def publish(self, repo, files, *, revision="main", gated=False):
        """Commit a folder, or {name: bytes, text or JSON value}, and return the commit."""
        if isinstance(files, Path):
            files = {p.relative_to(files).as_posix(): p.read_bytes() for p in files.rglob("*") if p.is_file()}
        files = {name: _as_bytes(content) for name, content in files.items()}
        commit = hashlib.sha1(b"".join(name.encode() + data for name, data in sorted(files.items()))).hexdigest()
        self._commits[repo, revision] = self._commits[repo, commit] = commit, files
        if gated:
            self._gated.add(repo)
        return commit

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{self._server.server_port}"
        shared = {"HF_HOME": self.home, "HF_HUB_CACHE": self.cache, "HF_TOKEN_PATH": self.home / "token"}
        for name, value in {**shared, "HF_ENDPOINT": url, "no_proxy": "127.0.0.1"}.items():
            self._patch.setenv(name, str(value))
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE"):
            self._patch.delenv(name, raising=False)
        # huggingface_hub read the environment when it was imported.
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in {**shared, "ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template}.items():
            self._patch.setattr(constants, name, str(value))
        self._patch.setattr(constants, "HF_HUB_OFFLINE", False)
        close_session()
        return self

    def __exit__(self, *exception):
        self._patch.undo()
        close_session()
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, method, path, authorization):
        """The status, headers and body of the reply."""
        if self.busy:
            return self.busy.pop(0), {}, b""
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(?:revision|tree)/(.+))?", path)
        match = listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        if not match:
            return 404, {}, b""
        repo, revision = match[1], match[2] or "main"
        if not any(repo == known for known, _ in self._commits):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""  # the Hub does not say whether it is private
        if (repo, revision) not in self._commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, files = self._commits[repo, revision]
        if listing and "/tree/" in path:
            return 200, {}, _as_bytes([{"type": "file", "path": n, "size": len(files[n]), "oid": n} for n in files])
        if listing:
            return 200, {}, _as_bytes({"id": repo, "sha": commit, "siblings": [{"rfilename": n} for n in files]})
        if repo in self._gated and authorization != f"Bearer {self.TOKEN}":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if (name := match[3]) not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        if method == "GET":
            self.fetched.append(name)
        etag = hashlib.sha1(name.encode() + files[name]).hexdigest()
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, files[name]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.down:
            return
        status, headers, body = hub._answer(self.command, path, self.headers.get("Authorization"))
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


def _as_bytes(content):
    if isinstance(content, bytes):
        return content
    return (content if isinstance(content, str) else json.dumps(content)).encode()
