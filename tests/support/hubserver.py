"""A stand-in for the Hugging Face Hub on loopback, with the routes that checkpoints use."""

import base64
import contextlib
import hashlib
import json
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class StandInHub(contextlib.AbstractContextManager):
    def __init__(self):
        self.private = {}
        self.commits = {}
        self.heads = defaultdict(dict)
        self.tags = defaultdict(dict)
        self.downloads = []
        self.is_down = lambda path: False
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()

    def files(self, repo, tag):
        return self.commits[self.tags[repo][tag]]

    def answer(self, method, path, body):
        """A status, a body, and headers."""
        if self.is_down(path):
            return 503, {"error": "down"}, {}
        match [unquote(part) for part in path.split("/")[1:]]:
            case ["api", "repos", "create"]:
                asked = json.loads(body)
                repo = f"{asked['organization']}/{asked['name']}"
                status = 409 if repo in self.private else 200
                is_private = asked.get("private") or asked.get("visibility") == "private"
                self.private.setdefault(repo, is_private)
                return status, {"url": f"{self.url}/{repo}"}, {}
            case ["api", "validate-yaml"]:
                return 200, {}, {}
            case ["api", "models", owner, name, *route] if f"{owner}/{name}" in self.private:
                return self._in_repository(f"{owner}/{name}", method, route, body)
            case [_, _, "resolve", revision, *name]:
                return self._file(revision, "/".join(name))
        return 404, {}, {"X-Error-Code": "RepoNotFound"}

    def _in_repository(self, repo, method, route, body):
        tags = self.tags[repo]
        match method, route:
            case "GET", ["refs"]:
                refs = [
                    {"name": name, "ref": f"refs/tags/{name}", "targetCommit": commit}
                    for name, commit in tags.items()
                ]
                return 200, {"branches": [], "converts": [], "tags": refs}, {}
            case "POST", ["preupload", _]:
                regular = {"uploadMode": "regular", "shouldIgnore": False}
                return 200, {"files": [file | regular for file in json.loads(body)["files"]]}, {}
            case "POST", ["commit", _]:
                lines = [json.loads(line) for line in body.splitlines()]
                for file in (line["value"] for line in lines if line["key"] == "file"):
                    self.heads[repo][file["path"]] = base64.b64decode(file["content"])
                commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
                self.commits[commit] = dict(self.heads[repo])
                url = f"{self.url}/{repo}/commit/{commit}"
                return 200, {"commitUrl": url, "commitOid": commit}, {}
            case "POST", ["tag", commit] if commit in self.commits:
                if (name := json.loads(body)["tag"]) in tags:
                    return 409, {}, {}
                tags[name] = commit
                return 200, {}, {}
            case "DELETE", ["tag", name] if name in tags:
                del tags[name]
                return 200, {}, {}
        return 404, {}, {"X-Error-Code": "RevisionNotFound"}

    def _file(self, revision, name):
        """Only a hash names a revision here, so a download by tag fails."""
        if revision not in self.commits:
            return 404, {}, {"X-Error-Code": "RevisionNotFound"}
        if (content := self.commits[revision].get(name)) is None:
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": revision}
        self.downloads.append(name)
        return 200, content, {"X-Repo-Commit": revision, "ETag": hashlib.sha1(content).hexdigest()}


class _Handler(BaseHTTPRequestHandler):
    def _respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply, headers = self.server.hub.answer(
            self.command, urlsplit(self.path).path, body
        )
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_DELETE = _respond

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def hub_for_this_test(monkeypatch, home):
    """The client, here and in processes started from here, talks to the stand-in alone."""
    from huggingface_hub import constants

    with StandInHub() as hub:
        variables = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(home),
            "HF_TOKEN": "hf_made_up",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        downloads = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", downloads)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield hub
