"""A web server and a mail server on loopback, which keep what they are sent."""

import email
import email.policy
import json
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from aiosmtpd.controller import Controller

from tests.support.lab import eventually
from tests.support.ports import spare_port

HANG = "hang"


class Hooks:
    """`answers` gives a path a status other than 200, or has it hang until the test is over."""

    def __init__(self, tls=None):
        self.answers, self.location = {}, "/"
        self.asked, self.taken = [], defaultdict(list)  # every request; by path, those that got 200
        self._over = threading.Event()
        hooks = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                path = urlsplit(self.path).path.lstrip("/")
                answer = hooks.answers.get(path, 200)
                hooks.asked.append(self)
                if answer == HANG:
                    hooks._over.wait()
                    return
                if answer == 200:
                    hooks.taken[path].append(json.loads(body or "null"))
                self.send_response(answer, self.path)  # a careless service repeats the secret
                self.send_header("location", hooks.location)
                self.send_header("content-length", "2")
                self.end_headers()
                self.wfile.write(b"ok")

            do_GET = do_POST

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.address = f"127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self._over.set()
        self._server.shutdown()
        self._server.server_close()

    def url(self, path="", scheme="json"):
        return f"{scheme}://{self.address}/{path}"

    def got(self, path, count):
        eventually(lambda: len(self.taken[path]) >= count, f"{count} messages at /{path}")
        return self.taken[path]

    def one(self, path):
        (message,) = self.got(path, 1)
        return message


class Mail:
    """It knows no `nobody`."""

    def __init__(self, tls=None):
        self.taken = []
        self.port = spare_port()
        self._server = Controller(
            self,
            "127.0.0.1",
            self.port,
            server_hostname="mail.test",
            tls_context=tls,
            require_starttls=bool(tls),
        )

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop()

    def url(self, to):
        return f"mailto://127.0.0.1:{self.port}?from=dibs@lab.test&to={to}@lab.test"

    async def handle_RCPT(self, _server, _session, envelope, address, _options):
        if address.startswith("nobody@"):
            return "550 no such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, _server, _session, envelope):
        self.taken.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"
