"""The listening socket and the web server's thread, for `serve` and the live view alike."""

import logging
import re
import secrets
import socket
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from cafcn_deploy.errors import CafcnError, InputError
from cafcn_deploy.serve.guard import Guard, is_loopback

_IDLE_SECONDS = 75  # longer than a proxy keeps a connection, so that it never sends on one that is closing


class Server:
    """A port and its token. Making one takes the port, so that a clash is found before a model is loaded.

    `prefix` goes before the names of the options in its errors.
    """

    def __init__(self, host: str, port: int, token: str | None, prefix: str) -> None:
        if token and not re.fullmatch(r"[A-Za-z0-9._~+/=-]+", token):
            raise InputError(f"{prefix}token may hold only letters, digits and . _ ~ + / = -")
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=1024)
        except (OSError, UnicodeError, TypeError) as error:
            reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
            raise InputError(
                f"cannot listen on {host}, port {port}: {reason}; see {prefix}host and {prefix}port"
            ) from error
        # Only a socket that names TCP gets TCP_NODELAY from asyncio. Without that, each answer waits 40 ms.
        self._socket = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, listener.detach())
        address, port = self._socket.getsockname()[:2]
        self.made_token = not token and not is_loopback(address)
        self.token = secrets.token_hex(16) if self.made_token else token or None
        shown = socket.gethostname() if address in ("0.0.0.0", "::") else host if self.token else address
        self.url = f"http://[{shown}]:{port}" if ":" in shown else f"http://{shown}:{port}"

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def page_url(self, path: str) -> str:
        """The address to open in a browser. A token that the user chose is never printed."""
        query = f"?token={self.token if self.made_token else 'YOUR_TOKEN'}" if self.token else ""
        return self.url + path + query

    @contextmanager
    def serving(self, app: ASGIApp, public: Collection[str], grace: int) -> Iterator[None]:
        """Serve on a thread. On leaving, accepted requests get `grace` seconds. The `public` paths need no token."""
        logging.getLogger("uvicorn.error").setLevel(logging.ERROR)  # a client's mistakes are not worth a line each
        config = uvicorn.Config(
            Guard(app, self.token, public),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=grace,
        )
        server = uvicorn.Server(config)
        self._thread = threading.Thread(target=server.run, args=([self._socket],), name="cafcn-http")
        self._thread.start()
        try:
            while not server.started:
                self._thread.join(0.01)
                self.check()
            yield
        finally:
            server.should_exit = True
            try:
                self._thread.join()
            finally:
                server.force_exit = True  # after a second Ctrl-C

    def check(self) -> None:
        """Raise if the server's thread has died."""
        if not self._thread.is_alive():
            raise CafcnError("the web server has stopped")
