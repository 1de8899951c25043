"""All that is outside the sandbox in these tests: DNS, Debian's archive, npm and the three model APIs.

    mocks.py DIR INPUTS

DIR has server.pem, the file `key`, and the file `project` with the path of the current case's project.
INPUTS is the folder from `prepare`. Each request gets a line in DIR/arrivals. While DIR/hold exists, a
model's last answer waits.
"""

import base64
import hashlib
import http.server
import json
import shutil
import socket
import socketserver
import ssl
import struct
import sys
import threading
import time
import urllib.parse
from pathlib import Path

import models

FOLDER, INPUTS = map(Path, sys.argv[1:])
KEY = (FOLDER / "key").read_text().strip()
LOGIN = "token-from-a-login"
INSTRUCTION = b"An instruction from the owner."
ADDRESS = "203.0.113.10"
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
TLS.load_cert_chain(FOLDER / "server.pem")


def note(line):
    with open(FOLDER / "arrivals", "a") as log:
        print(line, file=log)


def ask(model, request):
    if INSTRUCTION in request:
        note("the owner's instruction")
    answer = model(json.loads(request))
    if models.DONE in json.dumps(answer) and (FOLDER / "hold").exists():
        note("held")
        while (FOLDER / "hold").exists():
            time.sleep(0.1)
    return answer


class Resolver(socketserver.BaseRequestHandler):
    """Gives every name the same IPv4 address."""

    def handle(self):
        query, sock = self.request
        end = query.index(0, 12) + 5
        is_ipv4 = query[end - 4 : end - 2] == b"\0\1"
        record = struct.pack(">HHHIH4s", 0xC00C, 1, 1, 60, 4, socket.inet_aton(ADDRESS)) if is_ipv4 else b""
        header = query[:2] + struct.pack(">5H", 0x8180, 1, is_ipv4, 0, 0)
        sock.sendto(header + query[12:end] + record, self.client_address)


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = 128

    def finish_request(self, request, client):
        is_tls = self.server_address[1] == 443
        super().finish_request(TLS.wrap_socket(request, server_side=True) if is_tls else request, client)

    def handle_error(self, *args):
        if not isinstance(sys.exception(), OSError):
            super().handle_error(*args)


class Web(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.body = self.read_body()
        self.route = urllib.parse.unquote(self.path.partition("?")[0])
        host = self.headers["host"]
        sent = {name: self.headers[name] for name in ("authorization", "x-api-key", "x-goog-api-key")}
        keys = [f" {name}={value.replace(KEY, 'REAL')}" for name, value in sent.items() if value]
        self.has_key = any(value in (KEY, f"Bearer {KEY}", f"Bearer {LOGIN}") for value in sent.values())
        note(f"{self.command} {host}{self.route}{''.join(keys)}")
        getattr(self, host.replace(".", "_").replace("-", "_"), self.missing)()

    do_POST = do_HEAD = do_GET

    def read_body(self):
        if "transfer-encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def reply(self, body, status=200, kind="application/json"):
        body = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.begin(status, {"Content-Length": len(body), "Content-Type": kind})
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def missing(self):
        self.reply({}, 404)

    def send_file(self, path):
        if ".." in path.parts or not path.is_file():
            return self.missing()
        self.begin(200, {"Content-Length": path.stat().st_size})
        with path.open("rb") as file:
            shutil.copyfileobj(file, self.wfile)

    def send_events(self, events):
        lines = (f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
        self.reply("".join(lines), kind="text/event-stream")

    def is_authorized(self):
        if not self.has_key:
            self.reply({"error": {"type": "authentication_error", "message": "wrong key"}}, 401)
        return self.has_key

    def deb_debian_org(self):
        self.send_file(INPUTS / self.route.lstrip("/"))

    def registry_npmjs_org(self):
        name = self.route.lstrip("/")
        if name.endswith(".tgz"):
            return self.send_file(INPUTS / "npm" / Path(name).name)
        if name.startswith("-/npm/v1/security/"):
            return self.reply({})
        versions = {}
        for path in (INPUTS / "npm").glob("*.json"):
            if (package := json.loads(path.read_text()))["name"] == name:
                tarball = f"https://registry.npmjs.org/{name}/-/{path.stem}.tgz"
                versions[package["version"]] = {**package, "dist": {"tarball": tarball}}
        if not versions:
            return self.missing()
        self.reply({"name": name, "dist-tags": {"latest": min(versions, key=len)}, "versions": versions})

    def grant_login(self, **more):
        """Ends an OAuth login, whichever code it brings."""
        self.reply({"access_token": LOGIN, "refresh_token": "refresh", "expires_in": 86400, **more})

    def platform_claude_com(self):
        self.grant_login(scope="user:inference user:profile")

    def auth_openai_com(self):
        if self.route.endswith("/usercode"):
            self.reply({"device_auth_id": "device", "user_code": "CODE", "interval": "1"})
        elif self.route.endswith("/deviceauth/token"):
            self.reply(dict.fromkeys(["authorization_code", "code_challenge", "code_verifier"], "code"))
        else:
            account = {"chatgpt_account_id": "account", "chatgpt_plan_type": "plus"}
            claims = base64.urlsafe_b64encode(json.dumps({"https://api.openai.com/auth": account}).encode())
            self.grant_login(id_token=f"e30.{claims.decode().rstrip('=')}.e30")

    def oauth2_googleapis_com(self):
        self.grant_login(token_type="Bearer")

    def cloudcode_pa_googleapis_com(self):
        if self.route.endswith(":loadCodeAssist"):
            self.reply({"currentTier": {"id": "free-tier"}, "cloudaicompanionProject": "project"})
        else:
            self.serve_gemini(lambda request: {"response": models.gemini(request["request"])})

    def api_anthropic_com(self):
        if self.route == "/api/hello":
            self.reply({})
        elif self.route != "/v1/messages":
            self.missing()
        elif self.is_authorized():
            project = (FOLDER / "project").read_text().strip()
            self.send_events(ask(lambda request: models.claude(request, project), self.body))

    def api_openai_com(self):
        if self.route not in ("/v1/responses", "/backend-api/codex/responses"):
            self.missing()
        elif self.is_authorized() and self.command == "POST":
            self.send_events(ask(models.codex, self.body))
        elif self.has_key:
            self.serve_websocket(models.codex)

    def chatgpt_com(self):
        if self.route != "/backend-api/wham/accounts/check":
            return self.api_openai_com()
        routing = {
            "workspace_backend_origin": "https://chatgpt.com",
            "account_routing_override": "NO_CONSTRAINT",
        }
        self.reply({"accounts": [{"id": "account", **routing}], "default_account_id": "account"})

    def generativelanguage_googleapis_com(self):
        self.serve_gemini(models.gemini)

    def serve_gemini(self, model):
        if not self.is_authorized():
            return
        if self.route.endswith(":streamGenerateContent"):
            answer = json.dumps(ask(model, self.body))
            self.reply(f"data: {answer}\n\n", kind="text/event-stream")
        elif self.route.endswith(":generateContent"):
            self.reply(ask(model, self.body))
        else:
            self.missing()

    def serve_websocket(self, model):
        proof = self.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(proof.encode()).digest()).decode()
        self.begin(101, {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Accept": accept})
        self.close_connection = True
        while (head := self.rfile.read(2)) and head[0] == 0x81:
            size = head[1] & 127
            size = size if size < 126 else int.from_bytes(self.rfile.read(2 if size == 126 else 8))
            mask = self.rfile.read(4)
            text = bytes(byte ^ mask[at % 4] for at, byte in enumerate(self.rfile.read(size)))
            for event in ask(model, text):
                data = json.dumps(event).encode()
                length = bytes([len(data)]) if len(data) < 126 else b"\x7e" + len(data).to_bytes(2)
                self.wfile.write(b"\x81" + length + data)


def main():
    servers = [socketserver.UDPServer(("192.0.2.53", 53), Resolver)]
    servers += [Server((ADDRESS, port), Web) for port in (80, 443)]
    for server in servers:
        threading.Thread(target=server.serve_forever, args=(None,)).start()
    (FOLDER / "arrivals").touch()


main()
