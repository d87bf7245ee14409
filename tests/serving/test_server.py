"""The edge server, over real sockets on loopback."""

import io
import json
import os
import shutil
import signal
import socket
import subprocess
import time

import gevent
import numpy as np
import pytest
from PIL import Image
from support import CLASSES, FOLDERS, ask, photos, refusal, start

import jaxwir
from benchmarks import load
from jaxwir.io import packing
from jaxwir.serving import app, batching, service

pytestmark = pytest.mark.xdist_group("server")

TOKEN = "sixteen-or-more-letters"
BYTES, JSON = "application/octet-stream", "application/json"


@pytest.fixture(scope="module")
def url(edge):
    with jaxwir.serve(edge / "index", port=0) as server:
        yield server.url


def png(size, mode="RGB"):
    Image.new(mode, size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_an_image_in_any_wrapping_gets_what_python_gives(url, edge):
    file = edge / "photos" / FOLDERS[2] / "2.png"
    content, expected = file.read_bytes(), jaxwir.open_index(edge / "index").search(file, 3)[0]
    chance = jaxwir.open_run(edge / "run").predict(file).probabilities.max()
    form = b'--b\r\nContent-Disposition: form-data; name="any"; filename="x"\r\n\r\n' + content + b"\r\n--b--\r\n"
    for body, kind in (
        (content, "application/x-www-form-urlencoded"),
        (iter([content[:9], content[9:]]), "image/png"),
        (content + bytes(2**18), "image/png"),
        (form, "multipart/form-data; boundary=b"),
    ):
        status, answer = ask(url, "/v1/image?k=3", body, Content_Type=kind)
        assert (status, answer["label"], len(answer["top"])) == (200, CLASSES[2], 5)
        assert answer["top"][0]["probability"] == pytest.approx(chance, abs=1e-3)
        assert [(str(edge / "photos" / one["path"]), one["label"]) for one in answer["neighbours"]] == [
            (one.path, one.label) for one in expected
        ]
        assert list(answer["times_ms"]) == ["decode", "wait", "embed", "classify", "search", "total"]
    thumbnail = Image.open(io.BytesIO(ask(url, "/" + answer["neighbours"][0]["thumbnail"])[1]))
    np.testing.assert_allclose(np.asarray(thumbnail.convert("L"), int), Image.open(file).convert("L"), atol=40)


def test_features_in_all_three_forms(url, edge):
    health = ask(url, "/health")[1]
    assert [health[name] for name in ("status", "sends", "values", "images")] == ["ok", "features", 12, 100]
    (features,) = jaxwir.open_run(edge / "run").transmit(edge / "photos" / "café" / "4.png")
    forms = (
        (json.dumps(features.tolist()), JSON),
        (features.tobytes(), BYTES),
        (packing.pack(features).tobytes(), BYTES),
    )
    for body, kind in forms:
        _, answer = ask(url, f"/v1/features?model={health['model']}", body, Content_Type=kind)
        assert (answer["label"], answer["neighbours"][0]["path"]) == ("café", "café/4.png")
        assert "embed" not in answer["times_ms"]


def test_every_bad_request_gets_its_status_and_a_reason(url, capfd):
    features = f"/v1/features?model={ask(url, '/health')[1]['model']}"
    cases = [
        ("/v1/image", b"", BYTES, 400, "no picture"),
        ("/v1/image", png((300, 300))[:60], "image/png", 400, "truncated"),
        ("/v1/image", png((900, 900))[:60], "image/png", 400, "truncated"),
        ("/v1/image", b"--b--\r\n", "multipart/form-data; boundary=b", 400, "one file"),
        ("/v1/image?k=11", png((9, 9)), "image/png", 400, "from 0 to 10"),
        ("/v1/image", b"%PDF-1.7", "image/png", 415, "not an image"),
        ("/v1/image", png((8193, 8192), "1"), "image/png", 413, "pixels"),
        ("/v1/image", b"P5 20000 20000 255 ", BYTES, 413, "pixels"),
        ("/v1/image", bytes(app.MOST_BYTES + 1), BYTES, 413, "33,554,432 bytes"),
        ("/v1/image", iter([png((9, 9)), bytes(app.MOST_BYTES)]), BYTES, 413, "33,554,432 bytes"),
        ("/v1/features", bytes(48), BYTES, 400, "model=ID"),
        ("/v1/features?model=0123456789abcdef", bytes(48), BYTES, 409, "another model"),
        ("/v1/symbols", bytes(48), BYTES, 400, "/v1/features"),
        (features, bytes(47), BYTES, 400, "48 bytes of float32 or 13 packed"),
        (features, b"\xff" * 48, BYTES, 400, "finite"),
        (features, bytes(48), "text/plain", 415, JSON),
        (features, bytes(2**20 + 1), BYTES, 413, "1,048,576 bytes"),
        (features, b"[" * 99_999, JSON, 400, "not JSON"),
        (features, json.dumps([1e30] * 12), JSON, 400, "finite"),
        (features, json.dumps([[1] * 12] * 2), JSON, 400, "one image"),
        *(
            (features, json.dumps(x), JSON, 400, "must be")
            for x in (["1"] * 12, [[1], []], {"a": 1}, None, [10**99] * 12)
        ),
        ("/v1/image", None, BYTES, 405, "not allowed"),
    ]
    for path, body, kind, expected, words in cases:
        status, answer = ask(url, path, body, Content_Type=kind)
        assert (status, words in answer["error"]) == (expected, True), (path, answer)
    assert ask(url, "/v1/image", png((9, 9)))[0] == 200
    assert not capfd.readouterr().err


def test_nothing_outside_the_index_is_served(url):
    for path in (
        "thumbnails/101",
        f"thumbnails/{2**64}",
        "thumbnails/../index.sqlite",
        "page/../app.py",
        "page/%2e%2e/app.py",
    ):
        assert ask(url, f"/{path}")[0] == 404
    assert ask(url, "/thumbnails/1", Host="photos.example")[0] == 403
    assert ask(url, "/thumbnails/1", Host="localhost:8080")[0] == 200


def test_concurrent_requests_are_batched_and_each_gets_its_own_answer(url, edge):
    files = sorted((edge / "photos").rglob("*.png"))
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as stalled:
        stalled.sendall(b"POST /v1/image HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999\r\n\r\nslow")
        responses, _ = load.post_all(f"{url}/v1/image", [file.read_bytes() for file in files], 300, 40)
    answers = load.answers(responses)
    assert [edge / "photos" / answer["neighbours"][0]["path"] for answer in answers] == files * 3
    assert max(answer["batch"] for answer in answers) > 1


def test_a_failed_batch_fails_only_its_own_requests():
    batches = []
    batcher = batching.Batcher(lambda numbers: batches.append(numbers) or [12 // n for n in numbers], 4)

    def call(number):
        try:
            return batcher(number)
        except ZeroDivisionError:
            return None

    calls = [gevent.spawn(call, number) for number in (1, 2, 3, 4, 0, 6, 12)]
    assert [one.get() for one in calls] == [12, 6, 4, 3, None, None, 1]
    assert batches == [[1, 2, 3, 4], [0, 6], [12]]


def test_the_neighbours_vote_where_there_is_no_classifier():
    neighbours = [{"label": label} for label in ("cat", None, "dog", "dog")]
    assert (service._vote(neighbours), service._vote(neighbours[1:2])) == ([("dog", 0.5), ("cat", 0.25)], [])


def test_a_token_guards_all_but_the_page_and_an_update_is_taken_up(edge, tmp_path):
    first, *_ = photos(tmp_path / "photos", 7)
    jaxwir.update_index(tmp_path / "photos", tmp_path / "index", run=edge / "run")
    with jaxwir.serve(tmp_path / "index", port=0, token=TOKEN) as server:
        url, key = server.url, {"Authorization": f"Bearer {TOKEN}", "Host": "edge.example"}
        for wrong in ({}, {"Authorization": f"Bearer {TOKEN}é"}):
            assert ask(url, "/health", **wrong) == (200, {"status": "ok"})
            assert (ask(url, "/thumbnails/1", **wrong)[0], ask(url, "/v1/image", b"x", **wrong)[0]) == (401, 401)
        assert (ask(url, "/")[0], ask(url, "/thumbnails/1", **key)[0]) == (200, 200)

        def thumbnail_once_found(path):
            for _ in range(600):
                time.sleep(0.1)
                if (best := ask(url, "/v1/image", content, **key)[1]["neighbours"][0])["path"] == path:
                    return ask(url, f"/{best['thumbnail']}", **key)
            pytest.fail(f"the server never took up {path}")

        content = first.read_bytes()
        old = ask(url, "/v1/image", content, **key)[1]["neighbours"][0]
        first.rename(first.with_name("renamed.png"))
        jaxwir.update_index(tmp_path / "photos", tmp_path / "index")
        assert ask(url, f"/{old['thumbnail']}", **key)[0] == 404
        thumbnail = thumbnail_once_found("10/renamed.png")
        shutil.rmtree(tmp_path / "index")
        first.parent.rename(first.parent.with_name("5"))
        jaxwir.update_index(tmp_path / "photos", tmp_path / "index", run=edge / "run")
        assert thumbnail_once_found("5/renamed.png") == thumbnail
    with pytest.raises(ConnectionRefusedError):
        ask(url, "/health")


def test_what_cannot_be_served_is_refused_before_anything_listens(url, edge, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert "cannot listen" in refusal(capsys, "serve", edge / "index", f"--port={url.rpartition(':')[2]}")
    assert "neither an index nor a run" in refusal(capsys, "serve", edge / "photos", "--port=0")
    monkeypatch.setattr(socket, "socket", None)
    for host in ("0.0.0.0", "::", ""):
        assert "needs a token" in refusal(capsys, "serve", edge / "index", f"--host={host}")
    monkeypatch.setenv("JAXWIR_TOKEN", "short")
    assert "16 or more" in refusal(capsys, "serve", edge / "index")


def test_the_command_serves_an_e2e_runs_symbols_and_stops_cleanly(shared, edge):
    run, file = jaxwir.open_run(shared / "run"), edge / "photos" / "café" / "4.png"
    (symbols,) = run.transmit(file) * 0.9
    with start("serve", run.path, "--port=0", devices=1, stdout=subprocess.PIPE) as process:
        try:
            url = process.stdout.readline().split()[-1]
            path, body = (
                f"/v1/symbols?model={run.halves().identity}",
                json.dumps([*symbols.real, *symbols.imag], default=float),
            )
            _, answer = ask(url, path, body, Content_Type=JSON)
            assert (answer["label"], answer["neighbours"]) == ("café", [])
            assert answer["top"][0]["probability"] == pytest.approx(run.receive(symbols).probabilities.max(), abs=1e-3)
            assert ask(url, "/v1/image", file.read_bytes())[1]["label"] == "café"
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
