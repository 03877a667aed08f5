"""A stand-in for the Hugging Face Hub on loopback, with real layouts and made-up text.

Use it like this:

    with serve(named_repositories()) as hub:
        subprocess.run([...], env=os.environ | hub.environment(tmp_path))
"""

import base64
import hashlib
import io
import json
import random
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
import zstandard
from huggingface_hub import constants

COMMIT = "0123456789abcdef0123456789abcdef01234567"
_SPLITS = ("test", "train", "validation")
_API = re.compile(
    r"/api/(?:datasets|models)/(?P<repo>[^/]+(?:/[^/]+)?)"
    r"(?:/(?P<action>tree|paths-info|revision)/(?P<revision>\w+)/?(?P<path>.*))?"
)
_UPLOAD = re.compile(r"/api/models/(?P<repo>.+)/(?P<step>preupload|commit)/main")
_FILE = re.compile(r"(?:/datasets)?/(?P<repo>.+?)/resolve/(?P<revision>\w+)/(?P<path>.+)")


def made_up(label, count, size=40):
    """Return rows of a label, a row number, and `size` random bytes that compress badly."""
    generator = random.Random(label)
    return [f"{label} {row} {generator.randbytes(size).hex(' ', 8)}" for row in range(count)]


def parquet(**columns):
    """Return the bytes of a Parquet file with these columns."""
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, row_group_size=1000)
    return file.getvalue()


def card(configs):
    """Return a README.md that maps each configuration's splits to its files."""
    entries = []
    for name, splits in configs.items():
        files = [{"split": split, "path": f"{name}/{split}-*"} for split in splits]
        entries.append({"config_name": name, "data_files": files})
    return f"---\n{yaml.safe_dump({'configs': entries})}---\n".encode()


def wikitext_rows(config, split):
    """Return rows in WikiText's style, where a blank row comes before each line."""
    rows = []
    for line in made_up(f"{config} {split}", 200):
        rows += ["", f" {line} \n"]
    return rows


def named_repositories(large=False):
    """Return the three data sets that have short names, as `{id: {path: bytes}}`.

    `large` makes the first files that are read outgrow a reader's buffers.
    """
    return {
        "abisee/cnn_dailymail": _news_files(large),
        "Salesforce/wikitext": _wikitext_files(),
        "mit-han-lab/pile-val-backup": _pile_files(large),
    }


def _news_files(large):
    versions = ("1.0.0", "2.0.0", "3.0.0")
    files = {"README.md": card(dict.fromkeys(versions, _SPLITS))}
    for version, split in product(versions, _SPLITS):
        shards = 3 if split == "train" else 1
        for shard in range(shards):
            label = f"{version} {split} {shard}"
            is_large = large and label == "3.0.0 train 0"
            rows = made_up(label, 20_000, 1000) if is_large else made_up(label, 600)
            files[f"{version}/{split}-{shard:05}-of-{shards:05}.parquet"] = parquet(
                article=rows, highlights=["In brief."] * len(rows), id=[row[:40] for row in rows]
            )
    return files


def _wikitext_files():
    configs = ("wikitext-103-raw-v1", "wikitext-103-v1", "wikitext-2-raw-v1", "wikitext-2-v1")
    files = {"README.md": card(dict.fromkeys(configs, _SPLITS))}
    for config, split in product(configs, _SPLITS):
        path = f"{config}/{split}-00000-of-00001.parquet"
        files[path] = parquet(text=wikitext_rows(config, split))
    return files


def _pile_files(large):
    rows = made_up("pile", 60_000, 1000) if large else made_up("pile", 600)
    lines = "".join(f'{{"text": "{row}", "meta": {{"pile_set_name": "Made"}}}}\n' for row in rows)
    return {"README.md": b"A backup.\n", "val.jsonl.zst": zstandard.compress(lines.encode(), 1)}


def model_repository(folder):
    """Return a model folder's files as a repository, `{path: bytes}`."""
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class Hub(ThreadingHTTPServer):
    """The server, whose attributes let a test change its answers and see what it has sent."""

    def __init__(self, repositories):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories = repositories  # {id: {path: bytes}}
        self.revisions = {}  # {(id, branch or commit): (commit, files)}, for all but main
        self.gated = set()  # Only the card of these repositories may be read.
        self.busy = lambda method, path: None  # This may return a status and headers to answer.
        self.sent = Counter()  # This counts the bytes of files sent, by repository.
        self.downloads = []  # Each is the client's token and the file's path.
        self.url = f"http://127.0.0.1:{self.server_port}"

    def add_revision(self, repo, branch, files):
        """Add a branch that holds these files, and return its commit."""
        commit = f"{len(self.revisions) + 1:040x}"
        self.revisions[repo, branch] = (commit, files)
        self.revisions[repo, commit] = (commit, files)
        return commit

    def environment(self, folder):
        """Return the variables that point a new process here, with its caches in `folder`."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(folder),
            "HF_HUB_CACHE": str(folder / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }


def point_at(url, monkeypatch, folder):
    """Do to this process what HF_ENDPOINT and HF_HOME would do to a new one."""
    files = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", url)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)


@contextmanager
def serve(repositories):
    """Run a `Hub` with these repositories in a thread, for as long as the context lasts."""
    with Hub(repositories) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    _commit = COMMIT

    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        busy_answer = self.server.busy(self.command, url.path)
        if busy_answer:
            status, headers = busy_answer
            self._read_body()
            return self._send(status, b"", headers)

        route = _API.fullmatch(unquote(url.path)) or _FILE.fullmatch(unquote(url.path))
        if not route or route["repo"] not in self.server.repositories:
            return self._refuse(401, "RepoNotFound")
        repo = route["repo"]
        revision = route["revision"]
        if revision in (None, "main", COMMIT):
            self._commit = COMMIT
            files = self.server.repositories[repo]
        elif (repo, revision) in self.server.revisions:
            self._commit, files = self.server.revisions[repo, revision]
        else:
            return self._refuse(404, "RevisionNotFound")

        if route.re is _FILE:
            return self._send_file(repo, files, route["path"])
        if route["action"] == "paths-info":
            return self._send_paths_info(_entries(files))
        if route["action"] == "tree":
            recursive = "recursive=true" in url.query.lower()
            return self._send_tree(_entries(files), route["path"], recursive)
        return self._send_json({"id": repo, "sha": self._commit})

    do_HEAD = do_GET

    def do_POST(self):
        """Take the steps of an upload. Any other request only reads."""
        upload = _UPLOAD.fullmatch(self.path)
        if upload and upload["step"] == "commit":
            return self._store_commit(upload["repo"])
        if upload:
            files = json.loads(self._read_body())["files"]
            inline = {"uploadMode": "regular", "shouldIgnore": False}
            return self._send_json({"files": [file | inline for file in files]})
        if self.path == "/api/repos/create":
            request = json.loads(self._read_body())
            repo = f"{request['organization']}/{request['name']}"
            self.server.repositories.setdefault(repo, {})
            return self._send_json({"url": f"{self.server.url}/{repo}"})
        if self.path == "/api/validate-yaml":
            self._read_body()
            return self._send_json({})
        return self.do_GET()

    def _store_commit(self, repo):
        for line in map(json.loads, self._read_body().splitlines()):
            if line["key"] == "file":
                file = line["value"]
                self.server.repositories[repo][file["path"]] = base64.b64decode(file["content"])
        url = f"{self.server.url}/{repo}/commit/{COMMIT}"
        self._send_json({"commitUrl": url, "commitOid": COMMIT})

    def _read_body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def _send_paths_info(self, entries):
        paths = parse_qs(self._read_body().decode()).get("paths", [])
        self._send_json([entries[path] for path in paths if path in entries])

    def _send_tree(self, entries, folder, recursive):
        if folder and folder not in entries:
            return self._refuse(404, "EntryNotFound")
        prefix = f"{folder}/" if folder else ""
        listing = []
        for path, entry in entries.items():
            is_child = path.rpartition("/")[0] == folder
            if is_child or (recursive and path.startswith(prefix)):
                listing.append(entry)
        self._send_json(listing)

    def _send_file(self, repo, files, path):
        if repo in self.server.gated and path != "README.md":
            return self._refuse(401, "GatedRepo")
        content = files.get(path)
        if content is None:
            return self._refuse(404, "EntryNotFound")

        status = 200
        headers = {"ETag": f'"{_object_id(path, content)}"'}
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if byte_range:
            size = len(content)
            start = int(byte_range[1])
            content = content[start : int(byte_range[2] or size) + 1]
            headers["Content-Range"] = f"bytes {start}-{start + len(content) - 1}/{size}"
            status = 206
        if self.command == "GET":
            self.server.sent[repo] += len(content)
            token = self.headers.get("Authorization", "").removeprefix("Bearer ")
            self.server.downloads.append((token, path))
        self._send(status, content, headers)

    def _send_json(self, answer):
        self._send(200, json.dumps(answer).encode(), {"Content-Type": "application/json"})

    def _refuse(self, status, code):
        self._send(status, b"", {"X-Error-Code": code})

    def _send(self, status, body, headers):
        self.send_response(status)
        headers = {"X-Repo-Commit": self._commit, "Content-Length": len(body), **headers}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _object_id(path, content):
    return hashlib.sha1(f"{path} {len(content)}".encode() + content[:4096]).hexdigest()


def _entries(files):
    """Return the API's description of each folder and file in a repository, by path."""
    folders = {path.rpartition("/")[0] for path in files} - {""}
    entries = {path: {"type": "directory", "path": path, "oid": COMMIT} for path in folders}
    for path, content in files.items():
        object_id = _object_id(path, content)
        entries[path] = {"type": "file", "path": path, "size": len(content), "oid": object_id}
    return entries
