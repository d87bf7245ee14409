"""Indexing, searching and bulk classification."""

import csv
import json
import os
import shutil
import sqlite3
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from support import CLASSES, FOLDERS, ROOT, cosines, examples, photos, refusal

import jaxwir
from benchmarks.uav_twin import Trunk
from jaxwir import JaxwirError
from jaxwir.data import images, listing
from jaxwir.io import files
from jaxwir.main import main


def stored(index):
    with sqlite3.connect(index / "index.sqlite") as sql:
        return {os.fsdecode(p): np.frombuffer(v, "<f4") for p, v in sql.execute("SELECT path, vector FROM images")}


def assert_as_if_new(index, folder, run):
    """The index holds each readable file once, with the vector that the run gives it."""
    vectors = stored(index)
    assert vectors.keys() == {
        str(path.relative_to(folder)) for path in folder.rglob("*.png") if path.stat().st_size > 9
    }
    expected = jaxwir.open_run(run).transmit([folder / path for path in vectors])
    np.testing.assert_allclose(list(vectors.values()), expected, atol=1e-4)


@pytest.fixture
def mine(edge, tmp_path):
    """A folder of photos, its index, and a function that updates that."""
    folder, index = tmp_path / "photos", tmp_path / "index"
    photos(folder, 21)
    jaxwir.update_index(folder, index, run=edge / "run")
    return folder, index, lambda: jaxwir.update_index(folder, index)


def test_100_good_files_are_indexed_and_3_bad_ones_listed(edge, tmp_path, capsys):
    folder, index = tmp_path / "photos", tmp_path / "index"
    good = photos(folder)
    Image.open(good[0]).resize((64, 64)).save(folder / os.fsdecode(b"IMG_\xff\x1b[2J.HEIC"), quality=95)
    good[1].write_bytes(good[1].read_bytes()[:90])
    (folder / "empty.jpg").touch()
    (folder / "2" / "notes.txt").write_text("no picture")
    before = {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}

    assert main(["index", str(folder), f"--index={index}", f"--run={edge / 'run'}"]) == 0
    assert "100 images indexed (100 embedded, 0 removed, 3 skipped)" in capsys.readouterr().out
    listed = [line.partition(": ")[0] for line in (index / "skipped.txt").read_text().splitlines()]
    assert listed == [str(good[1]), str(folder / "2" / "notes.txt"), str(folder / "empty.jpg")]
    assert {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))} == before
    assert (index / "index.sqlite").stat().st_mode & 0o077 == 0

    assert main(["search", str(index), str(good[0]), "--json", "--k=500"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found[0] == {"path": str(good[0]), "score": pytest.approx(1), "label": "10"}
    assert all(os.path.exists(one["path"]) for one in found)
    assert {one["label"] for one in found} == {*FOLDERS, None}
    assert [one["label"] for one in found].index(None) < 16
    assert main(["search", str(index), str(good[0]), "--k=500"]) == 0
    assert "\x1b" not in capsys.readouterr().out


def test_every_format_is_indexed_with_a_thumbnail_that_says_nothing_else(edge, tmp_path):
    (tmp_path / "all").mkdir()
    for name in images.FORMATS:
        for side in (40, 300):
            Image.new("RGB", (side, side), "teal").save(tmp_path / "all" / f"{side}.{name}", name, comment=b"secret")
    changes = jaxwir.update_index(tmp_path / "all", tmp_path / "index", run=jaxwir.open_run(edge / "run"))
    assert (changes.images, changes.skipped) == (2 * len(images.FORMATS), [])
    with sqlite3.connect(tmp_path / "index" / "index.sqlite") as sql:
        for (jpeg,) in sql.execute("SELECT jpeg FROM thumbnails"):
            np.testing.assert_allclose(images.decode(jpeg, 1)[0, 0], (0, 128, 128), atol=4)
            assert b"secret" not in jpeg


def test_search_ranks_by_the_cosine_of_the_runs_features(edge):
    index, run = jaxwir.open_index(edge / "index"), jaxwir.open_run(edge / "run")
    paths = sorted(map(str, (edge / "photos").rglob("*.png")))
    features = run.transmit(paths)
    expected = [[paths[row] for row in np.argsort(-scores)[:5]] for scores in cosines(features[:3], features)]
    for found in (index.search(paths[:3], 5), index.search_vectors(features[:3], 5)):
        assert [[one.path for one in own] for own in found] == expected
    for vectors, k in ((features[0, :5], 1), (features[0] * np.nan, 1), (features[0], 0), (features[0], 1001)):
        with pytest.raises(JaxwirError, match="must be"):
            index.search_vectors(vectors, k)


def test_an_update_embeds_only_what_changed(mine, edge):
    folder, index, update = mine
    assert update()[1:4] == (21, 0, 0)
    first, second, third = sorted((folder / "2").iterdir())
    status = first.stat()
    Image.open(first).rotate(90).save(first)
    os.utime(first, ns=(status.st_atime_ns, status.st_mtime_ns))
    second.rename(folder / "swap")
    third.rename(second)
    (folder / "swap").rename(third)
    (folder / "10").rename(folder / "ten")
    shutil.rmtree(folder / "seven")
    next((folder / "café").iterdir()).write_bytes(b"ruined")
    Image.new("RGB", (30, 20), "red").save(folder / "new.png")
    assert update()[1:4] == (18, 2, 7)
    assert_as_if_new(index, folder, edge / "run")


def test_a_missing_or_other_folder_leaves_the_index_and_a_moved_one_takes_it_along(mine, edge, tmp_path):
    folder, index, update = mine
    before, moved = stored(index).keys(), folder.rename(tmp_path / "moved")
    with pytest.raises(JaxwirError, match="there is no folder"):
        update()
    folder.mkdir()  # as a disk that is not mounted looks
    with pytest.raises(JaxwirError, match="is as it was"):
        update()
    Image.new("RGB", (9, 9)).save(folder / "other.png")
    with pytest.raises(JaxwirError, match="most of whose images are not in"):
        jaxwir.update_index(folder.rename(tmp_path / "other"), index)
    assert stored(index).keys() == before

    assert jaxwir.update_index(moved, index)[1:4] == (21, 0, 0)
    assert jaxwir.open_index(index).search(moved / "2" / "1.png")[0][0].path == str(moved / "2" / "1.png")


def test_images_that_are_out_of_reach_stay(mine, tmp_path, monkeypatch):
    folder, index, update = mine
    shutil.rmtree(folder / "10")
    (folder / "10").symlink_to(tmp_path / "unmounted")
    names = listing._names

    def denied(path):
        if str(path).endswith("/2/"):
            raise PermissionError(13, "Permission denied")
        return names(path)

    monkeypatch.setattr(listing, "_names", denied)
    changes = update()
    assert (changes[1:4], len(stored(index))) == ((21, 0, 0), 21)
    assert changes.skipped == [f"{folder / '2'}: Permission denied", f"{folder / '10'}: No such file or directory"]


def test_a_kill_inside_a_transaction_loses_nothing_that_was_saved(mine, edge):
    folder, index, update = mine
    photos(folder, 61)  # the first 21 are only saved again
    dying = (
        "import itertools, os, sys, jaxwir; from jaxwir.serving import bulk, store\n"
        "bulk._MOST_CHUNK, put, calls = 16, store.Store._put, itertools.count()\n"
        "store.Store._put = lambda *args: os.kill(os.getpid(), 9) if next(calls) == 21 + 25 else put(*args)\n"
        "jaxwir.update_index(*sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-c", dying, folder, index], cwd=ROOT).returncode == -9
    assert len(jaxwir.open_index(index)) == 21 + 16
    assert update()[1:4] == (61, 24, 0)
    assert_as_if_new(index, folder, edge / "run")


def test_another_embedder_is_refused_and_a_moved_one_is_accepted(mine, edge, shared, tmp_path, capsys):
    folder, index, _ = mine
    query, other = folder / "2" / "1.png", f"--run={shared / 'run'}"
    for words in (["index", folder, f"--index={index}"], ["search", index, query], ["serve", index, "--port=0"]):
        assert "cannot be compared" in refusal(capsys, *words, other)

    copy = shutil.copytree(edge / "run", tmp_path / "copy")
    assert jaxwir.update_index(folder, index, run=copy).embedded == 0
    moved = copy.rename(tmp_path / "moved")
    assert "give its new place as --run" in refusal(capsys, "search", index, query)
    assert jaxwir.open_index(index, run=moved).search(query)[0][0].path == str(query)


def test_places_that_cannot_hold_an_index_are_refused(mine, edge, tmp_path, capsys, monkeypatch):
    folder, index, _ = mine
    drone = ROOT / "tests" / "formats" / "2"
    monkeypatch.chdir(folder)
    assert "inside the folder" in refusal(capsys, "index", ".")
    assert "is not an index" in refusal(capsys, "index", folder, f"--index={edge / 'run'}")
    assert "not a jaxwir index" in refusal(capsys, "search", folder, "2/1.png")
    assert "only e2e and mec" in refusal(capsys, "index", folder, f"--index={tmp_path / 'new'}", f"--run={drone}")
    with files.locked(index):
        assert "another jaxwir command" in refusal(capsys, "index", folder, f"--index={index}")
    with sqlite3.connect(index / "index.sqlite") as sql:
        sql.execute("PRAGMA user_version = 99")
    assert "upgrade jaxwir" in refusal(capsys, "search", index, "2/1.png")
    (index / "index.sqlite").write_text("not a database, though long enough to look like one " * 9)
    assert "cannot use the index" in refusal(capsys, "search", index, "2/1.png")


def test_the_default_embedder_is_pinned_and_embeds_as_pytorch_does(tmp_path, monkeypatch):
    torch.manual_seed(0)
    trunk, pixels = Trunk([1, 2], 8).eval(), np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)
    file, revisions = tmp_path / "c0ffee" / "model.safetensors", []
    file.parent.mkdir()
    safetensors.torch.save_file(trunk.state_dict(), file)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, revision: revisions.append(revision) or file)
    (tmp_path / "flat").mkdir()
    Image.fromarray(pixels).save(tmp_path / "flat" / "one.png")
    jaxwir.update_index(tmp_path / "flat", tmp_path / "index")

    x = (torch.tensor(pixels) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    expected = trunk(x.permute(2, 0, 1)[None])[-1].mean((0, 2, 3)).detach()
    np.testing.assert_allclose(stored(tmp_path / "index")["one.png"], expected, atol=0.02 * expected.max())
    assert jaxwir.open_index(tmp_path / "index").search(pixels)[0][0][1:] == (pytest.approx(1), None)
    assert revisions == [None, "c0ffee", "c0ffee"]
    assert len(jaxwir.open_index(tmp_path / "index", weights=file)) == 1


def test_classify_gives_a_row_for_every_file(edge, shared, tmp_path):
    good = photos(tmp_path / "photos", 7)
    for run in (edge / "run", shared / "run"):
        words = ["classify", run, *good[:6], tmp_path / "absent.png", good[6].parent, f"--out={tmp_path / 'out.csv'}"]
        assert main(list(map(str, words))) == 0
        with (tmp_path / "out.csv").open() as file:
            rows = [(row["label"], row["error"]) for row in csv.DictReader(file)]
        expected = [(name.replace("=1+1", "[=1+1]"), "") for name in CLASSES]
        assert rows == [*expected[:6], ("", "no such file"), expected[6]]


def test_the_python_example(edge, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(photos(tmp_path / "photos", 21)[6], "query.png")
    shutil.copytree(edge / "run", "runs/signs")
    exec(*examples("search.md", "python"), {})
    counts, *found = capsys.readouterr().out.splitlines()
    assert (counts, [line.split()[-1] for line in found]) == ("21 21 0 []", ["seven"] * 3)
