"""A Hugging Face hub on a loopback port, with the two routes that a download takes."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants


class Hub:
    def __init__(self):
        self.commits = {}  # by repository and revision: the hash and the files
        self.failures = {}  # by file name: the status and the error code
        self.fetched = []

    def push(self, name, folder, branch="main"):
        paths = filter(Path.is_file, sorted(Path(folder).rglob("*")))
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = f"{len(self.commits):040x}"
        self.commits[name, branch] = self.commits[name, commit] = commit, files
        return commit

    def answer(self, path):
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)/revision/([^/]+)()", path)
        if not (match := listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)):
            return 404, {}, b""
        name, revision, file = map(unquote, match.groups())
        if (name, revision) not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound" if (name, "main") in self.commits else "RepoNotFound"}, b""
        commit, files = self.commits[name, revision]
        if listing:
            siblings = [{"rfilename": each} for each in files]
            return 200, {}, json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode()
        if file in self.failures or file not in files:
            status, code = self.failures.get(file, (404, "EntryNotFound"))
            return status, {"X-Error-Code": code}, b""
        self.fetched.append(file)
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(files[file]).hexdigest()}, files[file]


@contextmanager
def local_hub(cache, monkeypatch):
    """Also for the processes that a test starts."""
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(urlsplit(self.path).path)
            self.send_response_only(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {"ENDPOINT": endpoint, "HF_HUB_CACHE": str(cache)}.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv(name if name.startswith("HF_") else f"HF_{name}", value)
        files = endpoint + urlsplit(constants.HUGGINGFACE_CO_URL_TEMPLATE).path
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        try:
            yield hub
        finally:
            server.shutdown()
