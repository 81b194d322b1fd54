"""The few routes of the hub that `kernels` uses, serving one repository from memory on 127.0.0.1."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0ffee" * 6 + "c0de"


class Hub(ThreadingHTTPServer):
    def __init__(self, repo, branch, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repo, self.branch, self.files = repo, branch, files
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.downloaded = set()

    def tree(self, folder, recursive):
        entries = {}
        for name, data in self.files.items():
            entries[name] = {"type": "file", "path": name, "oid": hashlib.sha1(data).hexdigest(), "size": len(data)}
            for parent in map(str, PurePosixPath(name).parents[:-1]):
                entries[parent] = {"type": "directory", "path": parent, "oid": COMMIT, "size": 0}
        folder = PurePosixPath(folder)
        depth = None if recursive else 1
        return [entry for name, entry in entries.items() if folder in PurePosixPath(name).parents[:depth]]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        path = unquote(url.path)
        api, resolve = f"/api/kernels/{hub.repo}", f"/kernels/{hub.repo}/resolve/{COMMIT}/"
        if path == f"{api}/refs":
            branch = {"name": hub.branch, "ref": f"refs/heads/{hub.branch}", "targetCommit": COMMIT}
            self.reply_json({"branches": [branch], "tags": [], "converts": []})
        elif path in (f"{api}/revision/{COMMIT}", f"{api}/revision/{hub.branch}"):
            self.reply_json({"id": hub.repo, "sha": COMMIT})
        elif path.startswith(tree := f"{api}/tree/{COMMIT}"):
            recursive = parse_qs(url.query.lower()).get("recursive") == ["true"]
            self.reply_json(hub.tree(path.removeprefix(tree).strip("/"), recursive))
        elif (name := path.removeprefix(resolve)) in hub.files:
            hub.downloaded.add(name)
            self.reply(200, hub.files[name])
        else:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def reply_json(self, value):
        self.reply(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def reply(self, status, body, headers=None):
        self.send_response(status)
        standard = {"Content-Length": len(body), "ETag": f'"{hashlib.sha1(body).hexdigest()}"', "X-Repo-Commit": COMMIT}
        for name, value in {**standard, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


@contextmanager
def serve(repo, branch, files):
    """Serve `files`, a dict of contents by path, as the only branch of `repo`."""
    with Hub(repo, branch, files) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
