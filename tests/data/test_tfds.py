"""TFDS without TensorFlow. Downloads come from a server on loopback."""

import functools
import hashlib
import http.server
import io
import json
import shutil
import struct
import sys
import threading

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image
from support import cifar_files, patterns

from jaxwir import JaxwirError
from jaxwir.data import sources
from jaxwir.data import tfds as our_tfds

ARRAYS = patterns(28, 14)


@pytest.fixture(autouse=True)
def data_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "tfds"


class Patterns(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=(None, None, 3)),
            "coarse": tfds.features.ClassLabel(num_classes=2),
            "label": tfds.features.ClassLabel(names=ARRAYS["class_names"].tolist()),
        }
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
        )

    def _split_generators(self, dl_manager):
        return {split: self._generate_examples(split) for split in ("train", "test")}

    def _generate_examples(self, split):
        for index, (image, label) in enumerate(zip(ARRAYS[f"x_{split}"], ARRAYS[f"y_{split}"], strict=True)):
            png = io.BytesIO()
            Image.fromarray(image).save(png, "PNG")  # TFDS would encode an array with TensorFlow
            yield index, {"image": png.getvalue(), "coarse": 0, "label": label}


def prepare(data_dir, file_format):
    builder = Patterns(data_dir=data_dir, file_format="array_record" if file_format == "tfrecord" else file_format)
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    folder = data_dir / "patterns" / "1.0.0"
    if file_format == "tfrecord":  # only TensorFlow writes these, so the same records are framed here
        for split in ("train", "test"):
            records = builder.as_data_source(split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES)
            framed = b"".join(struct.pack("<QI", len(record), 0) + record + bytes(4) for record in records)
            (folder / f"patterns-{split}.tfrecord-00000-of-00001").write_bytes(framed)
        info = json.loads((folder / "dataset_info.json").read_text())
        (folder / "dataset_info.json").write_text(json.dumps(info | {"fileFormat": "tfrecord"}))
    return folder


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord", "parquet"])
def test_a_prepared_set_loads_in_any_format(data_dir, file_format):
    prepare(data_dir, file_format)
    data = sources.load("tfds:patterns", 8)
    assert data.classes == ARRAYS["class_names"].tolist()
    np.testing.assert_array_equal(data.test.images, ARRAYS["x_test"])
    np.testing.assert_array_equal(data.test.labels, ARRAYS["y_test"])
    assert "tensorflow" not in sys.modules


def test_a_truncated_or_unprepared_set_is_named(data_dir):
    shard = prepare(data_dir, "tfrecord") / "patterns-test.tfrecord-00000-of-00001"
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(JaxwirError, match="truncated: its test split has 13 of 14"):
        sources.load("tfds:patterns", 8)
    for name in ("mnist", "no_such_set"):
        with pytest.raises(JaxwirError, match=f"tfds:{name} is not prepared"):
            sources.load(f"tfds:{name}", 8)


@pytest.mark.parametrize("edition", [10, 100])
def test_cifar_is_downloaded_once_and_verified(tmp_path, monkeypatch, edition):
    url, official = our_tfds._official_archive(f"cifar{edition}")
    assert url.endswith(f"/cifar-{edition}-binary.tar.gz")
    images, _, files = cifar_files(edition)
    (tmp_path / "files").mkdir()
    for name, content in files.items():
        (tmp_path / "files" / name).write_bytes(content)
    shutil.make_archive(tmp_path / "cifar", "gztar", tmp_path, "files")
    content = (tmp_path / "cifar.tar.gz").read_bytes()
    right = type(official)(
        size=tfds.core.utils.Size(len(content)), checksum=hashlib.sha256(content).hexdigest(), filename="cifar.tar.gz"
    )

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/cifar.tar.gz"
        monkeypatch.setattr(our_tfds, "_official_archive", lambda _: (url, official))
        with pytest.raises(JaxwirError, match="could not download"):
            sources.load(f"tfds:cifar{edition}", 32)
        monkeypatch.setattr(our_tfds, "_official_archive", lambda _: (url, right))
        sources.load(f"tfds:cifar{edition}", 32)
        server.shutdown()
    np.testing.assert_array_equal(sources.load(f"tfds:cifar{edition}", 32).test.images, images)
