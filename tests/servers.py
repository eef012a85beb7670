"""S3 servers on loopback, and a proxy in front of them."""

import http.client
import os
import secrets
import shutil
import subprocess
import sys
import threading
import uuid
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
import botocore
import pytest
import s3fs

from infra.services import free_port, seaweedfs_command, wait_until

KEYS = {"AWS_ACCESS_KEY_ID": secrets.token_hex(8), "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16)}


@dataclass
class Bucket:
    """`faults` are played, in order, on GETs of shards: "busy" is a 503, "short" a cut body,
    "wrong" a changed one.

    `answer(method, path, is_signed)` may give a status for the proxy to answer with, or "hang up".
    """

    uri: str
    fetched: int = 0
    faults: list = field(default_factory=list)
    calls: list = field(default_factory=list)
    answer: Callable = lambda *_: None


@dataclass
class Server:
    port: int

    def client(self):
        return boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=f"http://127.0.0.1:{self.port}",
            config=botocore.config.Config(retries={"max_attempts": 0}),
            **{name.lower(): value for name, value in KEYS.items()},
        )

    def is_ready(self):
        try:
            self.client().create_bucket(Bucket=uuid.uuid4().hex)
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return False
        return True

    @contextmanager
    def bucket(self, monkeypatch):
        name = uuid.uuid4().hex
        self.client().create_bucket(Bucket=name)
        bucket = Bucket(f"s3://{name}")
        proxy = ThreadingHTTPServer(("127.0.0.1", 0), _proxy(self.port, bucket))
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        for key, value in (KEYS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_port}"}).items():
            monkeypatch.setenv(key, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield bucket
        proxy.shutdown()
        proxy.server_close()


def _proxy(port, bucket):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def relay(self):
            sent = self.rfile.read(int(self.headers["Content-Length"] or 0))
            bucket.calls.append((self.command, self.path))
            if status := bucket.answer(self.command, self.path, "Authorization" in self.headers):
                self.refuse(status)
                return
            upstream = http.client.HTTPConnection("127.0.0.1", port)
            upstream.request(self.command, self.path, sent, self.headers)
            reply = upstream.getresponse()
            body = reply.read()
            upstream.close()
            is_shard = self.command == "GET" and "/shards/" in self.path
            fault = bucket.faults.pop(0) if is_shard and bucket.faults else None
            if fault == "busy":
                body = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"
            bucket.fetched += len(body) if self.command == "GET" else 0
            self.send_response_only(503 if fault == "busy" else reply.status)
            for name, value in reply.getheaders():
                if (
                    name.lower() not in ("content-length", "transfer-encoding", "connection")
                    and "checksum" not in name.lower()
                ):
                    self.send_header(name, value)
            self.send_header(
                "Content-Length", reply.getheader("Content-Length", 0) if self.command == "HEAD" else len(body)
            )
            self.end_headers()
            self.wfile.write({"short": body[: len(body) // 2], "wrong": body[::-1]}.get(fault, body))
            self.close_connection = fault == "short"

        def refuse(self, status):
            self.close_connection = status == "hang up"
            if not self.close_connection:
                code = {403: "AccessDenied", 500: "InternalError"}.get(status)
                body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>" if code else "<html>No</html>"
                self.send_response_only(status)
                self.send_header("Content-Length", len(body))
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else body.encode())

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    return Handler


@contextmanager
def _running(command, port, folder):
    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(command, env=os.environ | KEYS, cwd=folder, stdout=log, stderr=log)
    try:
        wait_until(Server(port).is_ready)
        yield Server(port)
    finally:
        process.kill()  # SeaweedFS takes half a minute over SIGTERM
        process.wait()


def moto_server(folder):
    port = free_port()
    return _running([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port, folder)


def seaweedfs_server(folder):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (`weed`) is not on PATH")
    port = free_port()
    return _running(seaweedfs_command(folder, port), port, folder)
