"""A teacher: it answers `GET /X` with the value that the student should learn for X."""

import argparse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Teacher(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(str(3 * float(self.path[1:])).encode())

    def log_message(self, *_: object) -> None:
        """Requests are not worth a line each."""


parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int, required=True)
with ThreadingHTTPServer(("", parser.parse_args().port), Teacher) as server:
    print("serving")
    server.serve_forever()
