"""The edge server: the app, with its model and index."""

import contextlib
import re
import threading
from typing import Any, Self

from jaxwir.errors import JaxwirError
from jaxwir.io import files
from jaxwir.serving import app, embedders, store
from jaxwir.serving.embedders import Place
from jaxwir.serving.index import Index, embedder_of, require_neighbours
from jaxwir.serving.listener import Listener
from jaxwir.serving.service import Service

SHORTEST_TOKEN = 16
_REFRESH_S = 1.0


def _check(host: str, token: str) -> None:
    recipe = "set JAXWIR_TOKEN, such as to the output of `openssl rand -hex 16`"
    if not token and not app.is_loopback(host):
        raise JaxwirError(f"other machines could reach {host!r}, so it needs a token; {recipe}")
    if token and not re.fullmatch(rf"[!-~]{{{SHORTEST_TOKEN},}}", token):
        raise JaxwirError(f"a token must be {SHORTEST_TOKEN} or more ASCII characters with no spaces; {recipe}")


class Server:
    """Answers at `url` from background threads, until it is closed. Get one from `jaxwir.serve`."""

    def __init__(self, path: Place, host: str, port: int, token: str, k: int, **embedder: Place | None) -> None:
        _check(host, token)
        require_neighbours(k)
        self._closed, self._store_lock = threading.Event(), threading.Lock()
        with contextlib.ExitStack() as cleanup:
            listener = Listener(host, port)
            cleanup.callback(listener.close)
            self._store = store.Store(path) if store.is_index(path) else None
            if self._store:
                cleanup.callback(self._store.close)
            self._service = self._open(path, k, **embedder)
            listener.start(app.create(self._service, self._thumbnail, token))
            cleanup.pop_all()
        self.url, self._listener = listener.url, listener
        self._refresher = threading.Thread(target=self._refresh, daemon=True)
        self._refresher.start()

    def _open(self, path: Place, k: int, run: Place | None, weights: Place | None) -> Service:
        if self._store:
            halves = embedder_of(self._store, run, weights)[1]
            return Service(halves, Index(self._store, halves), k)
        if not (files.place(path) / "run.json").exists():
            raise JaxwirError(f"{path} is neither an index nor a run; make an index with `jaxwir index`")
        if run or weights:
            raise JaxwirError(f"{path} is a run, and needs no other embedder")
        return Service(embedders.load(embedders.origin(path, None)), None, k)

    def _thumbnail(self, id: int) -> bytes | None:
        with self._store_lock:
            return self._store.thumbnail(id) if self._store else None

    def _refresh(self) -> None:
        """Take up the index again each time that `jaxwir index` has finished with it, even if it was made anew."""
        while (index := self._service.index) and not self._closed.wait(_REFRESH_S):
            with contextlib.suppress(JaxwirError):  # it may be back by the next look
                self._look_again(index)

    def _look_again(self, index: Index) -> None:
        spare: Any = store.Store(index.path)
        try:
            about = spare.about()
            if about.get("updated", index.updated) != index.updated and about["identity"] == index.halves.identity:
                self._service.use(Index(spare, index.halves))
                with self._store_lock:
                    self._store, spare = spare, self._store
        finally:
            spare.close()

    def wait(self) -> None:
        self._closed.wait()

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._listener.close()
            self._refresher.join()
            if self._store:
                self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(
    path: Place,
    *,
    host: str = "127.0.0.1",
    port: int = 8080,
    token: str = "",
    k: int = 10,
    run: Place | None = None,
    weights: Place | None = None,
) -> Server:
    """Serve an index, or a run alone. It returns once the server is warm and listening. Port 0 takes a free one."""
    return Server(path, host, port, token, k, run=run, weights=weights)
