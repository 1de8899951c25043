"""The package registries and code hosts, at their real names and with their real redirects.

    mocks.py DIR        serves them, and writes the host of each request to DIR/arrivals
    mocks.py --names    prints their names

Each has one package, `demo`. Uploads succeed, so that only a preset can be what stops one.
"""

import base64
import hashlib
import http.server
import io
import json
import os
import socket
import socketserver
import ssl
import struct
import subprocess
import sys
import tarfile
import threading
import zipfile
from pathlib import Path
from typing import NamedTuple

ADDRESS = "203.0.113.10"
UPLOAD_HOSTS = ["crates.io", "upload.pypi.org", "uploads.github.com"]
GIT_HOSTS = ["github.com", "gitlab.com"]
APT_SUITES = {
    "deb.debian.org/debian": "trixie",
    "deb.debian.org/debian-security": "trixie-security",
    "security.debian.org/debian-security": "bullseye-security",
    "archive.ubuntu.com/ubuntu": "noble",
    "security.ubuntu.com/ubuntu": "noble-security",
}


class Redirect(NamedTuple):
    place: str


class WithHeaders(NamedTuple):
    headers: dict
    body: str | bytes


def tar(files):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return out.getvalue()


def zipped(files):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return out.getvalue()


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def npm():
    manifest = {"name": "demo", "version": "1.0.0"}
    package = tar(
        {"package/package.json": json.dumps(manifest), "package/index.js": "console.log('demo runs')"}
    )
    advisory = {"id": 1, "title": "a flaw in demo", "severity": "low", "vulnerable_versions": "<2", "url": ""}
    for host in "registry.npmjs.org", "registry.yarnpkg.com":
        place = f"{host}/demo/-/demo-1.0.0.tgz"
        version = {**manifest, "dist": {"tarball": f"https://{place}"}}
        yield (
            f"{host}/demo",
            {"name": "demo", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}},
        )
        yield place, package
        yield f"{host}/-/npm/v1/security/advisories/bulk", {"demo": [advisory]}


def pypi():
    name = "demo-1.0-py3-none-any.whl"
    files = {
        "demo.py": "print('demo runs')",
        "demo-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n",
        "demo-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "demo-1.0.dist-info/RECORD": "",
    }
    place = f"files.pythonhosted.org/packages/{name}"
    page = f'<!DOCTYPE html><a href="https://{place}">{name}</a>'
    yield "pypi.org/simple/demo/", WithHeaders({"Content-Type": "text/html"}, page)
    yield place, zipped(files)


def crates_io():
    manifest = '[package]\nname = "demo"\nversion = "1.0.0"\n'
    crate = tar({"demo-1.0.0/Cargo.toml": manifest, "demo-1.0.0/src/lib.rs": ""})
    entry = {
        "name": "demo",
        "vers": "1.0.0",
        "deps": [],
        "features": {},
        "cksum": sha256(crate),
        "yanked": False,
    }
    yield "index.crates.io/config.json", {"dl": "https://static.crates.io/crates", "api": "https://crates.io"}
    yield "index.crates.io/de/mo/demo", entry
    yield "static.crates.io/crates/demo/1.0.0/download", crate


def go():
    module, manifest = "proxy.golang.org/example.com/demo/@v", "module example.com/demo\n"
    stored = "storage.googleapis.com/proxy-golang-org-prod/3ec1-example.com:demo-v1.0.0.zip"
    yield f"{module}/list", "v1.0.0\n"
    yield f"{module}/v1.0.0.info", {"Version": "v1.0.0"}
    yield f"{module}/v1.0.0.mod", manifest
    yield f"{module}/v1.0.0.zip", Redirect(stored)
    yield (
        stored,
        zipped({"example.com/demo@v1.0.0/go.mod": manifest, "example.com/demo@v1.0.0/a.go": "package demo"}),
    )
    yield "sum.golang.org/lookup/example.com/demo@v1.0.0", "only Google can sign this"


def maven():
    def pom(group, name, packaging):
        return (
            f"<project><modelVersion>4.0.0</modelVersion><groupId>{group}</groupId><artifactId>{name}</artifactId>"
            f"<version>1</version><packaging>{packaging}</packaging></project>"
        )

    for host in "repo.maven.apache.org", "repo1.maven.org":
        for name, packaging in ("parent", "pom"), ("demo", "jar"):
            yield f"{host}/maven2/example/{name}/1/{name}-1.pom", pom("example", name, packaging)
        yield f"{host}/maven2/example/demo/1/demo-1.jar", zipped({"demo": ""})
    for name, data in (
        ("plugin-1.pom", pom("example", "plugin", "jar")),
        ("plugin-1.jar", zipped({"demo": ""})),
    ):
        stored = f"plugins-artifacts.gradle.org/example/plugin/1/{name}"
        yield f"plugins.gradle.org/m2/example/plugin/1/{name}", Redirect(stored)
        yield stored, data
    release = "github.com/gradle/gradle-distributions/releases/download/v9.3.1/gradle-9.3.1-bin.zip"
    stored = "release-assets.githubusercontent.com/gradle"
    yield "services.gradle.org/distributions/gradle-9.3.1-bin.zip", Redirect(release)
    yield release, Redirect(stored)
    paths = ["", "bin/", "bin/gradle", "lib/", "lib/gradle-launcher-9.3.1.jar"]
    yield stored, zipped({f"gradle-9.3.1/{path}": "" for path in paths})


def apt():
    for archive, suite in APT_SUITES.items():
        control = (
            f"Package: demo-{suite}\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: demo\n"
        )
        parts = {
            "debian-binary": b"2.0\n",
            "control.tar.gz": tar({"./control": control}),
            "data.tar.gz": tar({}),
        }
        package = b"!<arch>\n"
        for name, data in parts.items():
            package += f"{name:16}{0:<12}{0:<6}{0:<6}{100644:<8}{len(data):<10}`\n".encode()
            package += data + b"\n" * (len(data) % 2)
        index = (
            f"{control}Filename: pool/demo.deb\nSize: {len(package)}\nSHA256: {sha256(package)}\n".encode()
        )
        release = (
            f"Suite: {suite}\nDate: Thu, 01 Jan 2026 00:00:00 UTC\nArchitectures: amd64\nComponents: main\n"
        )
        release += f"SHA256:\n {sha256(index)} {len(index)} main/binary-amd64/Packages\n"
        yield f"{archive}/dists/{suite}/Release", release
        yield f"{archive}/dists/{suite}/main/binary-amd64/Packages", index
        yield f"{archive}/pool/demo.deb", package


def github():
    api, stored = "api.github.com/repos/owner/demo", "release-assets.githubusercontent.com/asset"
    requests = {
        "totalCount": 1,
        "nodes": [{"number": 7, "title": "A change"}],
        "pageInfo": {"hasNextPage": False},
    }
    asset = {"name": "asset", "url": f"https://{api}/releases/assets/1"}
    release = {"tag_name": "v1", "assets": [asset], "tarball_url": f"https://{api}/tarball/v1"}
    yield "api.github.com/graphql", {"data": {"repository": {"pullRequests": requests}}}
    yield f"{api}/releases/latest", {**release, "upload_url": "https://uploads.github.com/assets{?name}"}
    yield f"{api}/releases/assets/1", Redirect(stored)
    yield stored, "an asset\n"
    yield f"{api}/tarball/v1", Redirect("codeload.github.com/owner/demo/tar.gz/v1")
    archive = WithHeaders(
        {"Content-Disposition": "attachment; filename=demo.tar.gz"}, tar({"a": "an archive\n"})
    )
    yield "codeload.github.com/owner/demo/tar.gz/v1", archive
    yield "raw.githubusercontent.com/owner/demo/main/README", "a raw file\n"


def gitlab():
    yield "gitlab.com/api/v4/projects/owner%2Fdemo/merge_requests", [{"id": 1, "iid": 7, "title": "A change"}]


FILES = {place: it for site in (npm, pypi, crates_io, go, maven, apt, github, gitlab) for place, it in site()}
NAMES = sorted({place.split("/")[0] for place in FILES} | {*UPLOAD_HOSTS, *GIT_HOSTS})


class Dns(socketserver.BaseRequestHandler):
    def handle(self):
        query, sock = self.request
        labels, at = [], 12
        while query[at]:
            labels.append(query[at + 1 : at + 1 + query[at]].decode())
            at += 1 + query[at]
        is_known = ".".join(labels) in NAMES
        has_record = is_known and query[at + 1 : at + 3] == b"\0\1"
        record = struct.pack(">HHHIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton(ADDRESS) if has_record else b""
        header = struct.pack(">5H", 0x8180 if is_known else 0x8183, 1, has_record, 0, 0)
        sock.sendto(query[:2] + header + query[12 : at + 5] + record, self.client_address)


class Web(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        host, (path, _, query) = self.headers["host"], self.path.partition("?")
        with open(FOLDER / "arrivals", "a") as log:
            log.write(host + "\n")
        place = host + path
        if host in GIT_HOSTS and ".git/" in path:
            return self.git(path, query, body)
        if place.startswith(("api.github.com", "gitlab.com/api")) and not self.has_token():
            return self.reply(401)
        if place.endswith(".pom.sha1") and (pom := FILES.get(place.removesuffix(".sha1"))):
            return self.reply(200, hashlib.sha1(pom.encode()).hexdigest())
        match FILES.get(place):
            case None:
                self.reply(404 if self.command in ("GET", "HEAD") else 200, "{}")
            case Redirect(target):
                self.reply(302, headers={"Location": f"https://{target}"})
            case WithHeaders(headers, data):
                self.reply(200, data, headers)
            case dict() | list() as value:
                self.reply(200, json.dumps(value), {"Content-Type": "application/json"})
            case data:
                self.reply(200, data)

    do_HEAD = do_POST = do_PUT = do_GET

    def has_token(self):
        token = (FOLDER / "token").read_text().strip()
        basic = "Basic " + base64.b64encode(f"git:{token}".encode()).decode()
        return self.headers["private-token"] == token or self.headers["authorization"] in (
            f"token {token}",
            basic,
        )

    def reply(self, status, body=b"", headers=None):
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def git(self, path, query, body):
        if not self.has_token():
            return self.reply(401, headers={"WWW-Authenticate": 'Basic realm="git"'})
        env = {
            "GIT_PROJECT_ROOT": str(FOLDER / self.headers["host"]),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "git",
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers.get("content-type", ""),
            "PATH": os.environ["PATH"],
        }
        output = subprocess.check_output(["git", "http-backend"], input=body, env=env)
        head, _, answer = output.partition(b"\r\n\r\n")
        self.reply(200, answer, dict(line.split(": ", 1) for line in head.decode().splitlines()))


class Server(http.server.ThreadingHTTPServer):
    def server_bind(self):
        """The base class looks up its own name here."""
        socketserver.TCPServer.server_bind(self)

    def finish_request(self, request, client):
        if self.server_address[1] == 443:
            request = TLS.wrap_socket(request, server_side=True)
        super().finish_request(request, client)

    def handle_error(self, *_):
        if not isinstance(sys.exception(), OSError):
            super().handle_error(*_)


if sys.argv[1] == "--names":
    print(*NAMES, sep="\n")
    sys.exit()
FOLDER = Path(sys.argv[1])
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
TLS.load_cert_chain(FOLDER / "server.pem")
for server in (
    Server((ADDRESS, 80), Web),
    Server((ADDRESS, 443), Web),
    socketserver.UDPServer(("192.0.2.53", 53), Dns),
):
    threading.Thread(target=server.serve_forever, args=(None,)).start()
(FOLDER / "arrivals").touch()
