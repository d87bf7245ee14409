"""A WSGI application on gevent's server, in a thread of its own."""

import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import gevent.event
import gevent.socket
from gevent import pywsgi

from jaxwir.errors import JaxwirError

MOST_CONNECTIONS = 512
SILENCE_S = 60
_CLOSING_S = 1


class _Server(pywsgi.WSGIServer):
    def handle(self, connection: Any, address: Any) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # headers and body are sent apart
        connection.settimeout(SILENCE_S)
        super().handle(connection, address)


class Listener:
    """The port is taken at once, so that a clash shows before any model loads. Nothing listens until `start`."""

    def __init__(self, host: str, port: int) -> None:
        if not 0 <= port < 2**16:
            raise JaxwirError(f"the port must be from 0 to 65535, not {port}")
        self._socket = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            self._socket.bind((host, port))
        except OSError as error:
            self._socket.close()
            raise JaxwirError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}"
        self._thread: threading.Thread | None = None
        self._stop: Future[Callable] = Future()

    def start(self, application: Callable) -> None:
        self._socket.listen(MOST_CONNECTIONS)
        self._thread = threading.Thread(target=self._run, args=(application,), daemon=True)
        self._thread.start()

    def _run(self, application: Callable) -> None:
        hub, stopping = gevent.get_hub(), gevent.event.Event()
        self._stop.set_result(lambda: hub.loop.run_callback_threadsafe(stopping.set))
        listening = gevent.socket.socket(fileno=self._socket.detach())
        server = _Server(listening, application, spawn=MOST_CONNECTIONS, log=None, environ={"SERVER_NAME": "jaxwir"})
        server.start()
        stopping.wait()
        server.stop(_CLOSING_S)
        hub.destroy(destroy_loop=True)

    def close(self) -> None:
        """Requests under way get a moment to finish."""
        if self._thread:
            self._stop.result()()
            self._thread.join()
        self._socket.close()
