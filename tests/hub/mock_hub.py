"""Hugging Face's side of a download, on the loopback interface."""

import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_FILE = re.compile(r"/((?:datasets/)?[^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_API = re.compile(r"/api/(?:models/)?((?:datasets/)?[^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(?:/(.+))?)?")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs = {}, {}
        self.is_mirror = False  # it then lists nothing, and its 404s don't say what is missing
        self.is_down = False
        self.failing = set()  # files that get a 500
        self.downloads = []
        self.after_download = lambda: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, repository, folder, *refs):
        """Commits the files of `folder`, and moves main and `refs` there."""
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = hashlib.sha1(f"{repository} {len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = files
        self.refs |= {(repository, ref): commit for ref in ("main", commit, *refs)}
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if hub.is_down:
            return self.connection.shutdown(socket.SHUT_RDWR)
        file, api = _FILE.fullmatch(path), None if hub.is_mirror else _API.fullmatch(path)
        if not (file or api):
            return self._lacks("EntryNotFound")
        repository, revision = (file[1], file[2]) if file else (api[1], api[3] or "main")
        if not (commit := hub.refs.get((repository, unquote(revision)))):
            return self._lacks("RevisionNotFound" if (repository, "main") in hub.refs else "RepoNotFound")
        if file:
            return self._file(commit, unquote(file[3]))
        names = [name for name in hub.commits[commit] if name.startswith(api[4] or "")]
        tree = [{"type": "file", "path": name, "oid": "0", "size": len(hub.commits[commit][name])} for name in names]
        about = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in names]}
        return self._send(200, {}, json.dumps(tree if api[2] == "tree" else about).encode())

    do_HEAD = do_GET

    def _file(self, commit, name):
        hub = self.server
        if name in hub.failing:
            return self._send(500, {})
        if (content := hub.commits[commit].get(name)) is None:
            return self._lacks("EntryNotFound", {"X-Repo-Commit": commit})
        if self.command == "GET":
            hub.downloads.append(name)
            hub.after_download()
        return self._send(200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}, content)

    def _lacks(self, code, headers=()):
        self._send(404, {} if self.server.is_mirror else {"X-Error-Code": code, **dict(headers)})

    def _send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
