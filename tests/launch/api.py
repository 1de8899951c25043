"""A mock API on 203.0.113.10:8080, which appends each request's key to the file `keys`."""

from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        with Path("keys").open("a") as keys:
            print(self.headers["x-api-key"], file=keys)
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.do_GET()


with HTTPServer(("203.0.113.10", 8080), Handler) as server:
    Path("keys").touch()
    server.serve_forever()
