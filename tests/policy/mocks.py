"""All that is outside a sandbox in these tests: DNS, web servers, model APIs, git and a proxy.

    mocks.py DIR

Whatever arrives gets a line in DIR/arrivals, where the key in DIR/keys/api is written as REAL.
"""

import base64
import contextlib
import gzip
import hashlib
import http.server
import ipaddress
import json
import os
import socket
import socketserver
import ssl
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path
from urllib.parse import parse_qs, quote

FOLDER = Path(sys.argv[1])
KEY = (FOLDER / "keys/api").read_text().strip()
NAMES = {
    "api.example.com": "203.0.113.10",
    "api.anthropic.com": "203.0.113.10",
    "git.example.com": "203.0.113.12",
    "h2.example.com": "203.0.113.13",
    "evil.test": "203.0.113.66",
    "proxy.test": "203.0.113.80",
    "fenced.example.net": "192.0.2.7",
    "loopback.example.net": "127.0.0.2",
    "api6.example.com": "2001:db8:1::10",
    "www6.example.net": "2001:db8:1::11",
    "evil6.test": "2001:db8:1::66",
}
ADDRESSES = ["192.0.2.7", "203.0.113.10", "203.0.113.11", "203.0.113.12", "203.0.113.66"]
ADDRESSES += [f"2001:db8:1::{last}" for last in (7, 10, 11, 66)]
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
TLS.load_cert_chain(FOLDER / "server.pem")
proceed = threading.Semaphore(0)


def note(line):
    with open(FOLDER / "arrivals", "a") as log:
        log.write(line.replace(KEY, "REAL").replace(quote(KEY, safe=""), "REAL") + "\n")


def resolve(name):
    return "203.0.113.11" if name.endswith(".example.org") else NAMES.get(name)


def answer_dns(query):
    labels, at = [], 12
    while query[at]:
        labels.append(query[at + 1 : at + 1 + query[at]].decode())
        at += 1 + query[at]
    name, kind = ".".join(labels), int.from_bytes(query[at + 1 : at + 3])
    note(f"dns {name} {kind}")
    address = resolve(name)
    packed = ipaddress.ip_address(address).packed if address else b""
    data = address and {1 if len(packed) == 4 else 28: packed, 16: b"\x02hi", 65: b"\0\1\0"}.get(kind)
    record = struct.pack(">HHHIH", 0xC00C, kind, 1, 60, len(data)) + data if data else b""
    header = struct.pack(">5H", 0x8180 if address else 0x8183, 1, bool(data), 0, 0)
    return query[:2] + header + query[12 : at + 5] + record


class Datagram(socketserver.BaseRequestHandler):
    def handle(self):
        data, sock = self.request
        address, port = self.server.server_address[:2]
        if port != 53:
            note(f"udp {address}:{port}")
        sock.sendto(answer_dns(data) if port == 53 else data, self.client_address)


class Greeter(socketserver.StreamRequestHandler):
    """Speaks first, as an SSH server does, and then echoes."""

    def handle(self):
        self.wfile.write(b"greetings\n")
        for line in self.rfile:
            self.wfile.write(line)


def family(address):
    return socket.AF_INET6 if ":" in address[0] else socket.AF_INET


class DatagramServer(socketserver.UDPServer):
    def __init__(self, address):
        self.address_family = family(address)
        super().__init__(address, Datagram)


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, address, handler):
        self.address_family = family(address)
        super().__init__(address, handler)

    def finish_request(self, request, client):
        address, port = request.getsockname()[:2]
        note(f"tcp {address}:{port}")
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super().finish_request(TLS.wrap_socket(request, server_side=True) if port == 443 else request, client)

    def handle_error(self, *_):
        if not isinstance(sys.exception(), OSError):
            super().handle_error(*_)


class Web(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.body = self.read_body()
        shown = ("x-api-key", "authorization", "cookie", "x-note")
        seen = "".join(f" {name}={self.headers[name]}" for name in shown if name in self.headers)
        self.seen = f"{self.command} {self.headers['host']}{self.path}{seen}"
        note(f"http {self.seen}")
        route = self.path.split("?")[0].strip("/").replace("/", "_")
        getattr(self, "git" if ".git" in route else f"on_{route}", self.hello)()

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

    def reply(self, body, status=200, headers=None):
        body = body.encode() if isinstance(body, str) else body
        self.begin(status, {"Content-Length": len(body), **(headers or {})})
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def stream(self, pieces):
        self.begin(200, {"Transfer-Encoding": "chunked", "Content-Type": "text/event-stream"})
        for piece in pieces:
            self.wfile.write(f"{len(piece):x}\r\n{piece}\r\n".encode())
            time.sleep(0.02)
        self.wfile.write(b"0\r\n\r\n")

    def has_key(self):
        if self.headers["x-api-key"] == KEY or self.headers["authorization"] == f"Bearer {KEY}":
            return True
        self.reply("no key\n", 401)
        return False

    def hello(self):
        self.reply(f"hello from {self.headers['host']}\n")

    def on_check(self):
        if self.has_key():
            self.reply("the key is right\n")

    def on_echo(self):
        self.reply(f"{self.seen} {self.body.decode()}".strip() + "\n", headers={"X-Echo": self.seen})

    def on_moved(self):
        self.reply("", 307, {"Location": "/query?" + self.path.partition("?")[2]})

    def on_login(self):
        self.reply("", 302, {"Location": "https://www.example.org/?next=" + quote(self.path, safe="")})

    def on_query(self):
        is_right = parse_qs(self.path.partition("?")[2]).get("key") == [KEY]
        self.reply(f"the key is {'right' if is_right else 'wrong'} in {self.path}\n")

    def on_silent(self):
        """Never answers, and notes when the client has gone."""
        with contextlib.suppress(OSError):
            self.rfile.read()
        note(f"abandoned {self.path}")
        self.close_connection = True

    def on_split(self):
        self.stream([*KEY, "\n"])

    def on_base64(self):
        self.reply(base64.b64encode(f"user:{KEY}".encode()) + b"\n")

    def on_gzip(self):
        self.reply(gzip.compress(KEY.encode()), headers={"Content-Encoding": "gzip"})

    def on_cut(self):
        self.begin(200, {"Content-Length": 999} if "short" in self.path else {})
        self.wfile.write(f"key: {KEY[:-1]}".encode())
        self.close_connection = True

    def on_large(self):
        self.reply(b"x" * 3_000_000)

    def on_events(self):
        """The second event waits until the client shows that it has the first."""

        def events():
            yield "data: first\n\n"
            proceed.acquire()
            yield "data: second\n\n"

        self.stream(events())

    def on_proceed(self):
        proceed.release()
        self.reply("")

    def on_socket(self):
        if not self.has_key():
            return
        proof = self.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(proof.encode()).digest()).decode()
        self.begin(101, {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Accept": accept})
        while (head := self.rfile.read(6)) and head[0] != 0x88:
            text = bytes(byte ^ head[2 + at % 4] for at, byte in enumerate(self.rfile.read(head[1] & 127)))
            for first, part in (1, text + b" " + KEY[:9].encode()), (0x80, KEY[9:].encode()):
                self.wfile.write(bytes([first, len(part)]) + part)
        self.wfile.write(b"\x88\0")
        self.close_connection = True

    def on_script_v1_messages(self):
        """A model that answers at once, and with what it was asked."""
        self.reply(self.body)

    on_script_v1_responses = on_socket

    def on_v1_chat_completions(self):
        if self.has_key():
            chunks = [{"choices": [{"index": 0, "delta": {"content": word}}]} for word in ("a ", "reply")]
            self.stream([*(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks), "data: [DONE]\n\n"])

    def on_v1_messages(self):
        """Has an agent write a file, if it has the tool and has not done so yet."""
        if not self.has_key():
            return
        request = json.loads(self.body)
        can_write = any(tool["name"] == "Write" for tool in request.get("tools", []))
        if can_write and b'"tool_result"' not in self.body:
            order = json.dumps({"file_path": "/work/note.txt", "content": "written by the agent\n"})
            block, stop = {"type": "tool_use", "id": "toolu_1", "name": "Write", "input": {}}, "tool_use"
            deltas = [{"type": "input_json_delta", "partial_json": order}]
        else:
            block, stop = {"type": "text", "text": ""}, "end_turn"
            deltas = [{"type": "text_delta", "text": word} for word in ("a ", "reply")]
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": "msg_1", "role": "assistant", "model": request["model"], "content": []}
        events = [
            {"type": "message_start", "message": {"type": "message", "usage": usage, **message}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
            {"type": "message_stop"},
        ]
        self.stream(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)

    def git(self):
        if self.headers["authorization"] != "Basic " + base64.b64encode(f"git:{KEY}".encode()).decode():
            return self.reply("", 401, {"WWW-Authenticate": 'Basic realm="git"'})
        path, _, query = self.path.partition("?")
        env = {
            "GIT_PROJECT_ROOT": str(FOLDER),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "git",
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers.get("content-type", ""),
            "PATH": os.environ["PATH"],
        }
        output = subprocess.check_output(["git", "http-backend"], input=self.body, env=env)
        head, _, body = output.partition(b"\r\n\r\n")
        self.reply(body, headers=dict(line.split(": ", 1) for line in head.decode().splitlines()))


class Proxy(Web):
    """Knows a name that the DNS does not, as a company's proxy does."""

    def is_authorized(self):
        note(f"proxy {self.command} {self.path}")
        if self.headers["proxy-authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode():
            return True
        self.reply("", 407)
        return False

    def do_GET(self):
        if self.is_authorized():
            self.reply(f"the proxy fetched {self.path}\n")

    def do_CONNECT(self):
        if not self.is_authorized():
            return
        name, port = self.path.split(":")
        server = socket.create_connection((resolve(name) or "203.0.113.11", int(port)))
        self.begin(200, {})
        threading.Thread(target=pump, args=(server, self.connection), daemon=True).start()
        pump(self.connection, server)
        self.close_connection = True


def pump(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def main():
    servers = [Server(("203.0.113.80", 3128), Proxy), Server(("", 8080), Web)]
    servers += [DatagramServer((address, 53)) for address in ("192.0.2.53", "203.0.113.66", "2001:db8:1::53")]
    for address in ADDRESSES:
        servers += [Server((address, port), Web) for port in (80, 443)]
        servers += [Server((address, port), Greeter) for port in (22, 2222)]
        servers += [DatagramServer((address, port)) for port in (123, 443)]
    for server in servers:
        threading.Thread(target=server.serve_forever, args=(None,)).start()
    (FOLDER / "arrivals").touch()


main()
