"""A proxy on loopback that makes an S3 server fail now and then."""

import http.client
import random
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LOST, CUT = "lost", "cut"


class Proxy(ThreadingHTTPServer):
    """Stands before the server at 127.0.0.1:`port`, inside a `with` block.

    `fault(request)` may change the request. It gives None, a status to answer with, LOST to drop the server's answer,
    or CUT to drop the second half of it.
    """

    def __init__(self, port, fault=lambda request: None):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream, self.fault = port, fault
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.shutdown()
        self.server_close()


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        body, fault = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server.fault(self)
        status, data, headers = fault, b"", [("Content-Length", "0")]
        if not isinstance(fault, int):
            with closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                answer = upstream.getresponse()
                status, data, headers = answer.status, answer.read(), answer.getheaders()
                if answer.chunked:
                    headers = [(name, value) for name, value in headers if name != "Transfer-Encoding"]
                    headers.append(("Content-Length", str(len(data))))
        self.close_connection = True
        if fault == LOST or (fault == CUT and not data):
            return
        with suppress(ConnectionError):
            self.send_response_only(status)
            for name, value in [*headers, ("Connection", "close")]:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data[: len(data) // 2] if fault == CUT else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


def now_and_then(rate, seed=0):
    """A `Proxy`'s fault that strikes that share of the requests."""
    chance = random.Random(seed)
    return lambda request: chance.choice([LOST, CUT, 500, 503]) if chance.random() < rate else None
