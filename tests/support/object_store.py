"""MinIO, a real S3-compatible server, from conda-forge. It and its clients ask no other host."""

import os
import select
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import filelock
from environments import HOME

BUCKET = "runs"
_PACKAGE = "minio-server=2025.01.20.14.49.07"
_QUIET = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}


def minio():
    """Return the path of MinIO's program, which is installed on first use."""
    program = HOME / _PACKAGE.replace("=", "-") / "bin/minio"
    HOME.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(HOME / "minio.lock"):
        if not program.exists():
            create = ["create", "-qy", "-p", program.parents[1], "-c", "conda-forge", _PACKAGE]
            subprocess.run(["micromamba", *create], check=True, stdout=subprocess.DEVNULL)
    return program


@contextmanager
def serving(folder, host="127.0.0.1"):
    """Run a server with one bucket in `folder`, and yield the variables that a client needs."""
    with socket.create_server((host, 0)) as free:
        port = free.getsockname()[1]
    (folder / "disk" / BUCKET).mkdir(parents=True)
    login = {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": "made-up-secret"}
    command = [minio(), "server", folder / "disk", "--address", f"{host}:{port}", "--quiet"]
    env = {"HOME": str(folder), "PATH": os.environ["PATH"], "CI": "1", **_QUIET, **login}
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as server:
        try:
            while not _is_healthy(host, port):
                assert server.poll() is None
                time.sleep(0.1)
            yield {
                "AWS_ENDPOINT_URL": f"http://{host}:{port}",
                "AWS_ACCESS_KEY_ID": login["MINIO_ROOT_USER"],
                "AWS_SECRET_ACCESS_KEY": login["MINIO_ROOT_PASSWORD"],
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "no_proxy": host,
            }
        finally:
            server.kill()


@contextmanager
def dropping_once(endpoint, after):
    """Yield a proxy on loopback, which cuts the first connection to carry `after` bytes."""
    server = urlsplit(endpoint)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            upstream = socket.create_connection((server.hostname, server.port))
            with upstream, suppress(OSError):
                other_end = {self.request: upstream, upstream: self.request}
                relayed_bytes = 0
                while proxy.dropped or relayed_bytes < after:
                    readable, _, _ = select.select(list(other_end), [], [])
                    sender = readable[0]
                    chunk = sender.recv(1 << 16)
                    if not chunk:
                        return
                    other_end[sender].sendall(chunk)
                    relayed_bytes += len(chunk)
                proxy.dropped = True

    proxy = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay)
    proxy.daemon_threads = True
    proxy.dropped = False
    proxy.address = f"http://127.0.0.1:{proxy.server_address[1]}"
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    with proxy:
        yield proxy
        proxy.shutdown()


def _is_healthy(host, port):
    with socket.socket() as link:
        if link.connect_ex((host, port)):
            return False
        link.sendall(b"GET /minio/health/cluster HTTP/1.0\r\n\r\n")
        return b" 200 " in link.recv(100)
