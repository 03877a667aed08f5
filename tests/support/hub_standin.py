"""A stand-in for the Hugging Face Hub on loopback: the real repositories' layout, made-up text.

with serve(named_repositories()) as hub:
    subprocess.run([...], env=os.environ | hub.environment(tmp_path))
"""

import hashlib
import io
import json
import random
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
import zstandard
from huggingface_hub import constants

COMMIT = "0123456789abcdef0123456789abcdef01234567"
_API = re.compile(
    r"/api/(?:datasets|models)/([^/]+(?:/[^/]+)?)(?:/(tree|paths-info|revision)/(\w+)/?(.*))?"
)
_FILE = re.compile(r"(?:/datasets)?/(.+?)/resolve/(\w+)/(.+)")


def made_up(label, count, size=40):
    """Rows that say where they are from, then `size` random bytes as words that compress badly."""
    source = random.Random(label)
    return [f"{label} {row} {source.randbytes(size).hex(' ', 8)}" for row in range(count)]


def parquet(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, row_group_size=1000)
    return file.getvalue()


def card(configs):
    """A README.md that maps each configuration's splits to its files."""
    entries = [
        {
            "config_name": name,
            "data_files": [{"split": split, "path": f"{name}/{split}-*"} for split in splits],
        }
        for name, splits in configs.items()
    ]
    return f"---\n{yaml.safe_dump({'configs': entries})}---\n".encode()


def wikitext_rows(config, split):
    lines = made_up(f"{config} {split}", 200)
    return [row for line in lines for row in ("", f" {line} \n")]


def named_repositories(large=False):
    """The three named data sets. `large` makes the first files outgrow a reader's buffers."""
    splits = ("test", "train", "validation")
    versions = ("1.0.0", "2.0.0", "3.0.0")
    news = {"README.md": card(dict.fromkeys(versions, splits))}
    for version in versions:
        for split in splits:
            shards = 3 if split == "train" else 1
            for shard in range(shards):
                big = large and (version, split, shard) == ("3.0.0", "train", 0)
                rows = made_up(f"{version} {split} {shard}", *((20_000, 1000) if big else (600,)))
                news[f"{version}/{split}-{shard:05}-of-{shards:05}.parquet"] = parquet(
                    article=rows, highlights=["In brief."] * len(rows), id=[r[:40] for r in rows]
                )

    configs = [f"wikitext-{size}-{kind}" for size in (103, 2) for kind in ("raw-v1", "v1")]
    wiki = {"README.md": card(dict.fromkeys(configs, splits))} | {
        f"{config}/{split}-00000-of-00001.parquet": parquet(text=wikitext_rows(config, split))
        for config in configs
        for split in splits
    }

    rows = made_up("pile", *((60_000, 1000) if large else (600,)))
    lines = "".join(f'{{"text": "{row}", "meta": {{"pile_set_name": "Made"}}}}\n' for row in rows)
    pile = {"README.md": b"A backup.\n", "val.jsonl.zst": zstandard.compress(lines.encode(), 1)}
    return {
        "abisee/cnn_dailymail": news,
        "Salesforce/wikitext": wiki,
        "mit-han-lab/pile-val-backup": pile,
    }


def model_repository(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class Hub(ThreadingHTTPServer):
    def __init__(self, repositories):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories = repositories  # {id: {path: bytes}}
        self.revisions = {}  # {(id, branch or commit): (commit, files)}, besides main
        self.gated = set()  # ids of which only the card may be read
        self.busy = lambda method, path: None  # may give a status and headers to answer with
        self.sent = Counter()  # bytes of files, by id
        self.downloads = []  # (the client's token, path)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def add_revision(self, repo, branch, files):
        commit = f"{len(self.revisions) + 1:040x}"
        self.revisions |= dict.fromkeys([(repo, branch), (repo, commit)], (commit, files))
        return commit

    def environment(self, folder):
        """Variables that point a new process here, with its caches in `folder`."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(folder),
            "HF_HUB_CACHE": str(folder / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }


def point_at(url, monkeypatch, folder):
    """What HF_ENDPOINT and HF_HOME do in a new process."""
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
        if busy := self.server.busy(self.command, url.path):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            return self._send(busy[0], b"", busy[1])
        match = _API.fullmatch(unquote(url.path)) or _FILE.fullmatch(unquote(url.path))
        if not match or match[1] not in self.server.repositories:
            return self._refuse(401, "RepoNotFound")
        repo, *_, revision, folder = match.groups()
        if revision in (None, "main", COMMIT):
            self._commit, files = COMMIT, self.server.repositories[repo]
        elif (repo, revision) in self.server.revisions:
            self._commit, files = self.server.revisions[repo, revision]
        else:
            return self._refuse(404, "RevisionNotFound")
        if match.re is _FILE:
            return self._file(repo, files, path=folder)
        action, entries = match[2], _entries(files)
        if action == "paths-info":
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            answer = [entries[path] for path in form.get("paths", []) if path in entries]
        elif action == "tree":
            if folder and folder not in entries:
                return self._refuse(404, "EntryNotFound")
            deep = "recursive=true" in url.query.lower()
            answer = [
                entry
                for path, entry in entries.items()
                if path.rpartition("/")[0] == folder
                or (deep and path.startswith(f"{folder}/".lstrip("/")))
            ]
        else:
            answer = {"id": repo, "sha": self._commit}
        self._send(200, json.dumps(answer).encode(), {"Content-Type": "application/json"})

    do_HEAD = do_POST = do_GET

    def _file(self, repo, files, path):
        if repo in self.server.gated and path != "README.md":
            return self._refuse(401, "GatedRepo")
        content = files.get(path)
        if content is None:
            return self._refuse(404, "EntryNotFound")
        status, headers = 200, {"ETag": f'"{_oid(path, content)}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, size = int(span[1]), len(content)
            content = content[start : int(span[2] or size) + 1]
            headers["Content-Range"] = f"bytes {start}-{start + len(content) - 1}/{size}"
            status = 206
        if self.command == "GET":
            self.server.sent[repo] += len(content)
            token = self.headers.get("Authorization", "").removeprefix("Bearer ")
            self.server.downloads.append((token, path))
        self._send(status, content, headers)

    def _refuse(self, status, code):
        self._send(status, b"", {"X-Error-Code": code})

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in {
            "X-Repo-Commit": self._commit,
            "Content-Length": len(body),
            **headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _oid(path, content):
    return hashlib.sha1(f"{path} {len(content)}".encode() + content[:4096]).hexdigest()


def _entries(files):
    folders = {path.rpartition("/")[0] for path in files} - {""}
    return {path: {"type": "directory", "path": path, "oid": COMMIT} for path in folders} | {
        path: {"type": "file", "path": path, "size": len(content), "oid": _oid(path, content)}
        for path, content in files.items()
    }
