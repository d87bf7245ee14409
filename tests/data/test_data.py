"""Folders, arrays and CIFAR's archives."""

import os
import pickle
import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat
from support import cifar_files, patterns

from jaxwir import JaxwirError
from jaxwir.data import dataset, images, sources


def fill(folder, shade, count=5):
    """A class folder whose pictures tell their class by their red value."""
    folder.mkdir(parents=True)
    for index in range(count):
        Image.new("RGB", (9 + index, 12), (shade, index, 0)).save(folder / f"{index}.PNG")


def shades(data, split):
    return {(data.classes[label], int(image[4, 4, 0])) for image, label in zip(split.images, split.labels, strict=True)}


def test_class_folders_keep_their_names_and_list_what_is_unreadable(tmp_path):
    for name, shade in (("10", 10), ("2", 20), ("train", 30), ("cafe\u0301", 40)):
        fill(tmp_path / "wrapper" / name, shade)
    for clutter in (".git", "__MACOSX", "2/.thumbnails", "2/__MACOSX"):
        fill(tmp_path / "wrapper" / clutter, 99)
    for name in ("2/._0.PNG", "2/Thumbs.db", "2/broken.jpg", "notes.txt"):
        (tmp_path / "wrapper" / name).write_text("not a picture")
    (tmp_path / "wrapper" / "10" / "loop").symlink_to(tmp_path / "wrapper" / "10")

    data = sources.load(str(tmp_path), 8)
    assert data.classes == ["2", "10", "café", "train"]
    assert [len(split) for split in (data.train, data.validation, data.test)] == [12, 4, 4]
    for split in (data.train, data.validation, data.test):
        assert shades(data, split) == {("10", 10), ("2", 20), ("train", 30), ("café", 40)}
    assert [line.partition(": ")[0].rpartition("/")[2] for line in data.skipped] == ["notes.txt", "broken.jpg"]


@pytest.mark.parametrize(
    ("train", "test"), [("train", "test"), ("Training", "TEST"), ("train", "val"), ("seg_train", "seg_test")]
)
def test_a_test_folder_that_lacks_a_class_shifts_no_label(tmp_path, train, test):
    for name, shade in (("ant", 10), ("bee", 20), ("cat", 30)):
        fill(tmp_path / train / name, shade)
    fill(tmp_path / test / "Cat", 31)
    data = sources.load(str(tmp_path), 8)
    assert shades(data, data.test) == {("cat", 31)}
    assert list(data.carved) == ["validation"]
    assert [file.rpartition("/")[0] for file in data.carved["validation"]] == [f"{train}/{c}" for c in data.classes]


def test_doubled_split_folders_load_and_other_folders_are_listed(tmp_path):
    for split in ("seg_train", "seg_test"):
        for name, shade in (("ant", 10), ("bee", 20)):
            fill(tmp_path / split / split / name, shade)
    fill(tmp_path / "seg_pred", 30)
    data = sources.load(str(tmp_path), 8)
    assert shades(data, data.test) == {("ant", 10), ("bee", 20)}
    assert data.skipped == [f"{tmp_path / 'seg_pred'}: not a train, validation or test folder"]


def test_a_class_that_looks_like_a_split_is_not_guessed_at(tmp_path):
    for name in ("freight_train/day", "freight_train/night", "lorry"):
        fill(tmp_path / name, 10)
    with pytest.raises(JaxwirError, match="a class like lorry, or all the data"):
        sources.load(str(tmp_path), 8)


def test_faulty_folders_are_named(tmp_path):
    def fault():
        with pytest.raises(JaxwirError) as caught:
            sources.load(str(tmp_path), 8)
        return str(caught.value)

    assert "no class folders" in fault()
    fill(tmp_path / "train" / "ant", 10)
    assert "fewer than two classes" in fault()
    (tmp_path / "train" / "bee").mkdir()
    assert "bee is empty" in fault()
    (tmp_path / "train" / "bee" / "0.jpg").write_text("broken")
    assert "'bee'" in fault()
    fill(tmp_path / "train" / "bee" / "more", 20)
    fill(tmp_path / "test", 30)
    assert "its images have no labels" in fault()
    fill(tmp_path / "test" / "dog", 30)
    assert "dog matches no single class" in fault()


@pytest.mark.parametrize(
    "change",
    [
        lambda key, array: (key.upper(), array.astype(np.uint16)),
        lambda key, array: ({"x": "{}_images", "y": "{}_labels"}[key[0]].format(key[2:]), array),
        lambda key, array: (key, array / 255 if key[0] == "x" else array.astype(float)),
        lambda key, array: (key, array.astype(np.int64).transpose(0, 3, 1, 2) if key[0] == "x" else array[:, None]),
        lambda key, array: (key, array.astype(np.uint16) * 257 if key[0] == "x" else np.eye(7)[array]),
        lambda key, array: (key, array if key[0] == "x" else patterns()["class_names"][array]),
    ],
)
def test_arrays_as_people_save_them_give_the_same_data(tmp_path, change):
    clean = patterns()
    changed = dict(change(key, array) for key, array in clean.items() if key != "class_names")
    np.savez_compressed(tmp_path / "data.npz", class_names=clean["class_names"], **changed)
    data = sources.load(str(tmp_path / "data.npz"), 8)
    np.testing.assert_array_equal(data.test.images, clean["x_test"])
    np.testing.assert_array_equal(data.test.labels, clean["y_test"])
    assert data.fingerprint == sources.load(clean, 8).fingerprint


def test_labels_need_not_start_at_zero_or_be_dense():
    images = np.random.default_rng(0).integers(0, 256, (20, 8, 8), np.uint8)
    data = sources.load({"x": images, "y": [10, 2] * 10}, 8)
    assert data.classes == ["2", "10"]
    np.testing.assert_array_equal(data.test.labels, 1 - np.array(data.carved["test"]) % 2)
    np.testing.assert_array_equal(data.test.images[..., 2], images[data.carved["test"]])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"y_train": np.zeros(5)}, "280 images but labels of shape"),
        ({"y_test": np.full(101, 7)}, "test label 7 is not one of the 7 classes"),
        ({"y_train": np.arange(280) % 6}, "'seven'.* is empty"),
        ({"y_train": np.full(280, 0.5)}, "whole numbers"),
        ({"x_train": np.full((280, 8, 8, 3), -1.0)}, "do not normalise"),
        ({"x_train": np.full((280, 8, 8, 3), np.nan)}, "pixels must lie"),
        ({"x_train": np.zeros((280, 192))}, "images must be"),
        ({"x_val": np.zeros((1, 8, 8))}, "must hold x_train and y_train"),
    ],
)
def test_faulty_arrays_are_named(change, words):
    with pytest.raises(JaxwirError, match=words):
        sources.load(patterns() | change, 8)


def test_a_truncated_npz_and_too_much_data_are_refused(tmp_path):
    np.savez(tmp_path / "data.npz", **patterns())
    (tmp_path / "data.npz").write_bytes((tmp_path / "data.npz").read_bytes()[:-999])
    with pytest.raises(JaxwirError, match="truncated"):
        sources.load(str(tmp_path / "data.npz"), 8)
    with pytest.raises(JaxwirError, match=r"lower data\.image_size"):
        dataset.require_memory(10**9, 1024)


@pytest.mark.parametrize("seed", range(3))
def test_carved_splits_share_no_image_and_ignore_the_order(seed):
    arrays, random = patterns(), np.random.default_rng(seed)
    rows = np.concatenate([np.arange(280), random.integers(0, 280, 100)])  # with copies
    one, other = (
        sources.load({"x": arrays["x_train"][order], "y": arrays["y_train"][order]}, 8, 0.1, 0.2)
        for order in (rows, random.permutation(rows))
    )
    parts = [{image.tobytes() for image in split.images} for split in (one.train, one.validation, one.test)]
    assert [len(part) for part in parts] == [203, 21, 56]
    assert len(set().union(*parts)) == 280
    assert {image.tobytes() for image in other.validation.images} == parts[1]


def write_cifar(folder, edition, kind):
    images, labels, files = cifar_files(edition)
    folder.mkdir()
    for name, content in files.items():
        if kind == "binary":
            (folder / name).write_bytes(content)
    if kind != "binary":
        prefix, names = ("fine_", ["train", "test", "meta"]) if edition == 100 else ("", [n[:-4] for n in files])
        rows = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
        for name in names:
            fields = (
                {f"{prefix}label_names": list("abc")}
                if "meta" in name
                else {"data": rows, f"{prefix}labels": labels.tolist()}
            )
            if kind == "matlab":
                savemat(folder / f"{name}.mat", fields)
            else:
                (folder / name).write_bytes(pickle.dumps({k.encode(): v for k, v in fields.items()}, protocol=2))
    return images, labels


@pytest.mark.parametrize("kind", ["python", "binary", "matlab"])
@pytest.mark.parametrize("edition", [10, 100])
def test_cifar_archives_packed_or_not(tmp_path, edition, kind):
    folder = tmp_path / f"cifar-{edition}-{kind}"
    images, labels = write_cifar(folder, edition, kind)
    archive = shutil.make_archive(folder, "gztar", tmp_path, folder.name)
    for source in (archive, folder, tmp_path):
        data = sources.load(str(source), 32)
        assert data.classes == ["a", "b", "c"]
        assert data.title.startswith(f"part of CIFAR-{edition} ")
        np.testing.assert_array_equal(data.test.images, images)
        np.testing.assert_array_equal(data.test.labels, labels)


def test_damaged_cifar_is_named_and_a_pickle_runs_no_code(tmp_path):
    folder = tmp_path / "cifar-100-python"
    write_cifar(folder, 100, "python")
    with tarfile.open(tmp_path / "cut.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    (tmp_path / "cut.tar.gz").write_bytes((tmp_path / "cut.tar.gz").read_bytes()[:20_000])
    with pytest.raises(JaxwirError, match="truncated"):
        sources.load(str(tmp_path / "cut.tar.gz"), 32)

    (folder / "meta").unlink()
    with pytest.raises(JaxwirError, match="meta is missing"):
        sources.load(str(folder), 32)
    (folder / "test").write_bytes(b"cos\nmkdir\n(V" + bytes(tmp_path / "ran") + b"\ntR.")
    with pytest.raises(JaxwirError, match=r"test is truncated or damaged .*os\.mkdir"):
        sources.load(str(folder), 32)
    assert not (tmp_path / "ran").exists()


def test_a_folder_is_decoded_once_and_again_only_where_it_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name, shade in (("ant", 10), ("bee", 20)):
        fill(tmp_path / "set" / name, shade)
    Image.new("RGB", (9, 9), (10, 9, 0)).save(changing := tmp_path / "set" / "ant" / "9.tif")
    decode, calls = images.decode, []
    monkeypatch.setattr(images, "decode", lambda *args: calls.append(1) or decode(*args))

    def load(size=8):
        calls.clear()
        data = sources.load(str(tmp_path / "set"), size)
        return (
            len(calls),
            data.fingerprint,
            set().union(*(shades(data, s) for s in (data.train, data.validation, data.test))),
        )

    first = load()
    assert (first[0], load()) == (11, (0, *first[1:]))
    (stored,) = (tmp_path / "cache" / "jaxwir" / "decoded").iterdir()
    assert stored.parent.stat().st_mode & 0o077 == 0
    stored.write_bytes(stored.read_bytes()[:-99])
    assert load() == first

    before = changing.stat()
    Image.new("RGB", (9, 9), (77, 9, 0)).save(changing)
    os.utime(changing, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load()[::2] == (1, first[2] | {("ant", 77)})
    changing.unlink()
    assert load()[::2] == (0, first[2])
    assert load(size=9)[0] == 10
    monkeypatch.setenv("XDG_CACHE_HOME", str(stored))  # a file, so nothing can be written below it
    assert load()[::2] == (10, first[2])
