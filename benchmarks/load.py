"""HTTP clients that each post a request as soon as their last one is answered. They cost little of the CPU."""

import json
import re
import selectors
import socket
import time
import urllib.parse
from collections.abc import Sequence
from typing import Any

_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_PATIENCE_S = 120


def post_all(url: str, bodies: Sequence[bytes], count: int, clients: int) -> tuple[list[bytes], list[float]]:
    """The whole response to each of `count` requests, which go round the bodies, and the seconds that each took."""
    parts, numbers = urllib.parse.urlsplit(url), iter(range(count))
    head = f"POST {parts.path}?{parts.query} HTTP/1.1\r\nHost: {parts.netloc}\r\n".encode()
    requests = [
        head + b"Content-Type: application/octet-stream\r\nContent-Length: %d\r\n\r\n%s" % (len(b), b) for b in bodies
    ]
    responses, times_s = [b""] * count, [0.0] * count

    with selectors.DefaultSelector() as selector:

        def send(client: Any) -> None:
            if (number := next(numbers, None)) is None:
                selector.unregister(client)
                client.close()
                return
            selector.modify(client, selectors.EVENT_READ, (number, time.perf_counter()))
            client.sendall(requests[number % len(requests)])

        for _ in range(clients):
            selector.register(client := socket.create_connection((parts.hostname, parts.port)), selectors.EVENT_READ)
            send(client)
        while selector.get_map():
            if not (ready := selector.select(_PATIENCE_S)):
                raise TimeoutError(f"{url} did not answer")
            for key, _ in ready:
                (number, start), received = key.data, key.fileobj.recv(2**16)  # type: ignore[union-attr]
                if not received:
                    raise ConnectionError(f"{url} hung up")
                responses[number] += received
                header, ended, body = responses[number].partition(b"\r\n\r\n")
                if ended and len(body) >= int(_LENGTH.search(header)[1]):  # type: ignore[index]
                    times_s[number] = time.perf_counter() - start
                    send(key.fileobj)
    return responses, times_s


def answers(responses: Sequence[bytes]) -> list[Any]:
    """The JSON of each response, or None where its status is not 200."""
    return [json.loads(one.partition(b"\r\n\r\n")[2]) if one.startswith(b"HTTP/1.1 200") else None for one in responses]
