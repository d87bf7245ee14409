"""The HTTP interface, as a Flask app. docs/server.md describes it."""

import contextlib
import hmac
import ipaddress
import json
import os
import time
import urllib.parse
from collections.abc import Callable
from typing import Any

import flask
import gevent.lock
import numpy as np
from PIL import Image
from werkzeug import exceptions

from jaxwir.data import images
from jaxwir.errors import JaxwirError
from jaxwir.evaluation.halves import Halves
from jaxwir.io import packing
from jaxwir.serving.batching import in_thread
from jaxwir.serving.service import Service

MOST_BYTES = 2**25
MOST_PIXELS = 2**26
MOST_VALUE_BYTES = 2**20

_SMALL = 2**17  # bytes, and pixels
_MOST_DECODERS = 6
_STATUSES: dict[type, int] = {images.TooLarge: 413, images.NotAnImage: 415}
_OPEN = ("page", "static", "health")
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
_PAGE_POLICY = "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'; base-uri 'none'"


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _is_allowed(request: flask.Request, token: str) -> bool:
    given = request.environ.get("HTTP_AUTHORIZATION", "").partition(" ")[2]
    return not token or hmac.compare_digest(given.encode(), token.encode())


def _addressed_to_loopback(request: flask.Request) -> bool:
    """A page elsewhere can point its own name at 127.0.0.1, but its requests still carry that name."""
    try:
        return is_loopback(urllib.parse.urlsplit(f"//{request.environ.get('HTTP_HOST', 'localhost')}").hostname or "")
    except ValueError:
        return False


def _body(request: flask.Request) -> bytes:
    content = request.get_data(cache=False)
    if request.content_length is None and len(content) == request.max_content_length:  # in chunks, and cut short
        raise exceptions.RequestEntityTooLarge
    return content


def _picture(request: flask.Request) -> bytes:
    if request.mimetype != "multipart/form-data":
        content = _body(request)
    elif len(files := [file for _, file in request.files.items(multi=True)]) == 1:
        content = files[0].read()
    else:
        raise JaxwirError(f"the form must hold one file, not {len(files)}")
    if not content:
        raise JaxwirError("the request holds no picture")
    return content


def _values(request: flask.Request, halves: Halves) -> np.ndarray:
    request.max_content_length, width = MOST_VALUE_BYTES, halves.width
    if (model := request.args.get("model")) is None:
        raise JaxwirError(f"add ?model=ID, the identity of the model that computed these {halves.sends}")
    if model != halves.identity:
        raise exceptions.Conflict(f"these {halves.sends} are from another model than this server's, {halves.identity}")
    content = _body(request)
    if request.is_json:
        try:
            values = json.loads(content)
        except (ValueError, RecursionError):
            raise JaxwirError("the body is not JSON") from None
    elif request.mimetype != "application/octet-stream":
        raise exceptions.UnsupportedMediaType(f"send {halves.sends} as application/json or application/octet-stream")
    elif len(content) == width + 1:
        values = packing.unpack(np.frombuffer(content, np.uint8))
    elif len(content) == 4 * width:
        values = np.frombuffer(content, "<f4")
    else:
        raise JaxwirError(f"the body must be {4 * width} bytes of float32 or {width + 1} packed, not {len(content)}")
    if len(rows := halves.checked(values)) > 1:
        raise JaxwirError(f"a request holds the {halves.sends} of one image, not of {len(rows)}")
    return rows[0]


def _neighbours_wanted(request: flask.Request, most: int) -> int:
    text = request.args.get("k", "") if request.query_string else ""
    if text and not (text.isdecimal() and len(text) < 9 and int(text) <= most):
        raise JaxwirError(f"k must be a whole number from 0 to {most}, the server's --k")
    return int(text or most)


def _json(content: Any, status: int = 200, **headers: str) -> flask.Response:
    return flask.Response(json.dumps(content), status, _HEADERS | headers, content_type="application/json")


def _refusal(error: Exception) -> flask.Response:
    if isinstance(error, exceptions.RequestEntityTooLarge):
        return _json({"error": f"the request is over {flask.request.max_content_length:,} bytes"}, 413)
    if isinstance(error, exceptions.HTTPException):
        headers = {name: value for name, value in error.get_headers() if name != "Content-Type"}
        return _json({"error": error.description}, error.code or 500, **headers)
    return _json({"error": str(error)}, _STATUSES.get(type(error), 400))


def create(service: Service, thumbnail: Callable[[int], bytes | None], token: str) -> flask.Flask:
    """With no token, only requests that are addressed to this machine's loopback are answered."""
    app, halves = flask.Flask(__name__, static_folder="page"), service.halves
    app.config["MAX_CONTENT_LENGTH"] = MOST_BYTES
    app.register_error_handler(exceptions.HTTPException, _refusal)
    app.register_error_handler(JaxwirError, _refusal)
    Image.init()  # or the first request would import the decoders
    decoders = gevent.lock.Semaphore(min(os.cpu_count() or 1, _MOST_DECODERS))  # a decoded picture may take a gigabyte

    @app.before_request
    def guard() -> flask.Response | None:
        request = flask.request._get_current_object()  # type: ignore[attr-defined]
        if not (token or _addressed_to_loopback(request)):
            return _json({"error": "this server has no token, so it answers only to localhost"}, 403)
        if request.endpoint not in _OPEN and not _is_allowed(request, token):
            return _json(
                {"error": "send the header Authorization: Bearer TOKEN"}, 401, **{"WWW-Authenticate": "Bearer"}
            )
        return None

    def answer(decode: Callable[[flask.Request], np.ndarray]) -> flask.Response:
        request, start = flask.request._get_current_object(), time.perf_counter()  # type: ignore[attr-defined]
        k, sent = _neighbours_wanted(request, service.k), decode(request)
        decoded, found = time.perf_counter(), service(sent)
        steps = {"decode": decoded - start, "wait": found.began - decoded} | found.times_s
        return _json(
            {
                "label": found.top[0][0] if found.top else None,
                "top": [{"label": label, "probability": chance} for label, chance in found.top],
                "neighbours": found.neighbours[:k],
                "batch": found.batch,
                "times_ms": {k: round(1e3 * s, 3) for k, s in (steps | {"total": time.perf_counter() - start}).items()},
            }
        )

    def pixels(request: flask.Request) -> np.ndarray:
        content = _picture(request)
        if len(content) <= _SMALL:  # quicker than handing it to a thread
            with contextlib.suppress(images.TooLarge):
                return images.decode(content, halves.image_size, _SMALL)
        with decoders:
            return in_thread(images.decode, content, halves.image_size, MOST_PIXELS)

    @app.post("/v1/image")
    def image() -> flask.Response:
        return answer(pixels)

    @app.post("/v1/<any(features, symbols):sent>")
    def values(sent: str) -> flask.Response:
        if sent != halves.sends:
            raise JaxwirError(f"this server's model sends {halves.sends}; post them to /v1/{halves.sends}")
        return answer(lambda request: _values(request, halves))

    @app.get("/thumbnails/<int(max=9223372036854775807):id>")
    def thumbnails(id: int) -> flask.Response:
        if (content := in_thread(thumbnail, id)) is None:
            raise exceptions.NotFound("the index has no such image")
        return flask.Response(content, headers=_HEADERS, content_type="image/jpeg")

    @app.get("/health")
    def health() -> flask.Response:
        about = {
            "model": halves.identity,
            "sends": halves.sends,
            "values": halves.width,
            "image_size": halves.image_size,
            "classes": len(halves.classes),
            "images": len(service.index or ()),
            "k": service.k,
            "most_bytes": MOST_BYTES,
            "most_pixels": MOST_PIXELS,
        }
        return _json({"status": "ok"} | (about if _is_allowed(flask.request, token) else {}))

    @app.get("/")
    def page() -> flask.Response:
        response = app.send_static_file("index.html")
        response.headers["Content-Security-Policy"] = _PAGE_POLICY
        return response

    return app
