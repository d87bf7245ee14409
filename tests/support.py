"""A model and a data set small enough to train in seconds."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

import jaxwir
from jaxwir import config, main

ROOT = Path(__file__).parents[1]
CLASSES = ["10", "2", "<b>bold</b>", "=1+1", "café", "six", "seven"]
TINY = {
    "precision": "float32",
    "data.image_size": 8,
    "data.validation_fraction": 0.1,
    "augment.shift": 0,
    "augment.flip": False,
    "backbone.base": 4,
    "backbone.widen": 12,
    "backbone.stem_width": 8,
    "backbone.stem_stride": 1,
    "symbols": 8,
    "sweep.snr_db": "-10,0,20",
    **{f"stages.{stage}.batch_size": 16 for stage in ("backbone", "codec", "joint")},
    "stages.backbone.epochs": 4,
    "stages.codec.epochs": 3,
    "stages.joint.epochs": 3,
}


def tiny_fields(overrides=None):
    """Another backbone does not take the pyramid's options."""
    fields = TINY | (overrides or {})
    dropped = ("backbone.base", "backbone.widen", "backbone.stem_width") * ("backbone.convs" in fields)
    return {field: value for field, value in fields.items() if field not in dropped}


def tiny_config(overrides=None):
    return jaxwir.load_config("e2e", tiny_fields(overrides))


SMALL_VGG = {"backbone.name": "VGG16", "backbone.convs": [1, 1], "backbone.width": 4, "cut": 1}


def tiny_flags(overrides=None):
    return [f"--config.{field}={value}" for field, value in tiny_fields(overrides).items()]


def tiny_study(overrides=None):
    """Its scheme e2e, at the mixed training SNR and seed 0, is the tiny run with `SMALL_VGG`."""
    study = tiny_config(SMALL_VGG).to_dict() | {"system": "study", "seeds": [0, 1], "together": 8}
    study["backbones"], study["codecs"] = {"vgg": study.pop("backbone")}, {"gdn": study.pop("codec")}
    study["codecs"]["dense"] = {"name": "dense", "hidden": 8}
    for field in ("seed", "cut", "symbols", "train_snr_db"):
        del study[field]
    del study["sweep"]["snr_db"]
    study["schemes"] = {name: {"backbone": "vgg", "codec": name} for name in ("unsplit", "label", "jpeg")} | {
        "e2e": {"backbone": "vgg", "codec": "gdn", "cut": 1},
        "ae": {"backbone": "vgg", "codec": "dense", "cut": 1, "title": "=<i>AE_1 & 100%"},
    }
    figure = {"x": "snr_db", "symbols": [8], "snr_db": "0,20", "train_snr_db": "-5:20"}
    study["figures"] = {
        "curve": figure | {"schemes": ["e2e", "ae", "unsplit", "label", "jpeg"]},
        "regimes": figure | {"schemes": ["e2e"], "snr_db": 0, "train_snr_db": "-5:20,matched"},
    }
    return config.override(study | {"table": {"schemes": ["e2e", "ae", "label"], "symbols": 8}}, overrides or {})


def assert_same_weights(found, expected):
    assert found.keys() == expected.keys()
    for name in found:
        np.testing.assert_allclose(found[name], expected[name], atol=2e-3, err_msg=name)


def assert_same_run(found, expected):
    assert_same_weights(found.weights(), expected.weights())
    assert [row.point for row in found.results] == [row.point for row in expected.results]
    np.testing.assert_allclose(*([row.top1 for row in run.results] for run in (found, expected)), atol=2e-3)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def patterns(train=280, test=101):
    """Each class is one random picture under noise."""
    random = np.random.default_rng(0)
    pictures, arrays = random.uniform(40, 215, (len(CLASSES), 8, 8, 3)), {"class_names": np.array(CLASSES)}
    for split, count in (("train", train), ("test", test)):
        labels = arrays[f"y_{split}"] = np.arange(count) % len(CLASSES)
        arrays[f"x_{split}"] = (pictures[labels] + random.normal(0, 20, (count, 8, 8, 3))).clip(0, 255).astype(np.uint8)
    return arrays


def start(*words, devices=4, variables=(), **options):
    """jaxwir in a process of its own."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": str(ROOT)} | dict(variables)
    command = [sys.executable, "-m", "jaxwir.main", *map(str, words)]
    return subprocess.Popen(command, env=environment, text=True, **options)


def refusal(capsys, *words):
    """The one line with which the command line refuses these words."""
    capsys.readouterr()
    assert main.main([str(word) for word in words]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


def cifar_files(edition):
    """Twelve images and their labels, and the files of a binary CIFAR archive whose every batch holds them."""
    images, labels = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8), np.arange(12) % 3
    coarse = b"\x13" if edition == 100 else b""
    planes = [b"".join(image[..., colour].tobytes() for colour in range(3)) for image in images]
    batch = b"".join(coarse + bytes([label]) + pixels for label, pixels in zip(labels, planes, strict=True))
    batches = ["train", "test"] if edition == 100 else [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]
    names_file = "fine_label_names.txt" if edition == 100 else "batches.meta.txt"
    return images, labels, {f"{name}.bin": batch for name in batches} | {names_file: b"a\nb\nc\n\n"}


TINY_MEC = {
    "precision": "float32",
    "data.image_size": 16,
    "data.validation_fraction": 0.1,
    "augment.shift": 0,
    "network.widths": [8],
    "features": 12,
    "stages.network.batch_size": 16,
    "stages.network.optimizer": "adamw",
    "stages.network.epochs": 6,
}
FOLDERS = ["10", "2", "<img src=x onerror=alert(1)>", "=1+1", "café", "it's; DROP TABLE images", "seven"]


def photos(folder, count=100):
    """The test images of `patterns` as PNG files, each class in one of `FOLDERS`."""
    arrays, files = patterns(), []
    for index, (image, label) in enumerate(zip(arrays["x_test"][:count], arrays["y_test"], strict=False)):
        (folder / FOLDERS[label]).mkdir(parents=True, exist_ok=True)
        files.append(folder / FOLDERS[label] / f"{index}.png")
        Image.fromarray(image).save(files[-1])
    return files


def cosines(queries, gallery):
    queries, gallery = (np.asarray(x, np.float64) for x in (queries, gallery))
    return queries @ gallery.T / np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(gallery, axis=1))


def ask(url, path, body=None, **headers):
    """A server's status and answer. Headers are named with underscores for dashes."""
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)) as connection:
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        content = response.read()
    return response.status, json.loads(content) if response.getheader("Content-Type") == "application/json" else content


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
