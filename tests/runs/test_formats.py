"""What was stored in each released format still opens, and gives what it gave."""

import json
import shutil
from hashlib import sha256

import numpy as np
import pytest
from support import ROOT, patterns, photos

import jaxwir
from jaxwir.runs import workdir
from jaxwir.serving import bundle, store
from launch import job

FORMATS = ROOT / "tests" / "formats"


def stored(version, tmp_path):
    folder = shutil.copytree(FORMATS / str(version), tmp_path / "run")
    return jaxwir.open_run(folder), np.load(folder / "expected.npz"), patterns()


def assert_sweeps_as_before(run, arrays, tolerance=0.02):
    before, after = run.results, run.sweep(data=arrays)
    np.testing.assert_allclose([row.top1 for row in after], [row.top1 for row in before], atol=tolerance)


def test_an_e2e_run_of_format_1(tmp_path):
    run, expected, arrays = stored(1, tmp_path)
    symbols = run.transmit(arrays["x_test"][:4])
    np.testing.assert_allclose(symbols, expected["symbols"], atol=1e-4)
    np.testing.assert_allclose(run.receive(symbols).probabilities, expected["probabilities"], atol=1e-4)
    assert run.halves().identity == "98f3bd54b0545a50"  # as its indexes and bundles have it
    assert run.weights()["backbone.units.1.reduce.kernel"].shape == (1, 1, 16, 8)
    assert_sweeps_as_before(run, arrays, 0.04)  # its rows are from other draws of the noise, on 101 images

    unnamed = {field: value for field, value in run.config.items() if field != "system"}
    again = jaxwir.run(unnamed, run.path, data=arrays)
    np.testing.assert_array_equal(again.transmit(arrays["x_test"][:4]), symbols)


def test_a_uav_run_of_format_2(tmp_path):
    run, expected, arrays = stored(2, tmp_path)
    assert "fixed budgets" in run.report().read_text()
    np.testing.assert_array_equal(run.predict(arrays["x_test"][:4]).mask, expected["mask"])
    answer = run.receive(expected["message"].tobytes())
    np.testing.assert_allclose(answer.probabilities, expected["probabilities"], atol=1e-4)
    assert_sweeps_as_before(run, arrays)


def test_a_mec_run_of_format_3(tmp_path):
    run, expected, arrays = stored(3, tmp_path)
    np.testing.assert_allclose(run.transmit(arrays["x_test"][:4]), expected["features"], atol=1e-4)
    np.testing.assert_allclose(run.predict(arrays["x_test"][:4]).probabilities, expected["probabilities"], atol=1e-4)
    assert_sweeps_as_before(run, arrays)


def test_a_study_of_format_4(tmp_path):
    folder = shutil.copytree(FORMATS / "4", tmp_path / "study")
    before, settings = (folder / "results.csv").read_text(), json.loads((folder / "run.json").read_text())["config"]
    assert jaxwir.dry_run(settings, folder) == [f"0 of 2 cells are missing from {folder}"]
    (cell,) = jaxwir.run(settings, folder, data=patterns()).cells.values()
    assert (folder / "results.csv").read_text() == before
    symbols = jaxwir.open_run(cell).transmit(patterns()["x_test"][:4])
    np.testing.assert_allclose(symbols, np.load(folder / "expected.npz")["symbols"], atol=1e-4)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
@pytest.mark.usefixtures("plain")
def test_an_unfinished_run_of_format_4_ends_where_its_own_release_ended(optimizer, tmp_path):
    folder = shutil.copytree(FORMATS / "unfinished" / optimizer, tmp_path / "run")
    run = jaxwir.run(folder / "run.json", folder, data=patterns())
    expected = np.load(folder / "expected.npz")["symbols"]
    # Adam magnifies the rounding in gradients that should be zero. Losing its moments would cost 0.18 or more.
    tolerance = 2e-3 if optimizer == "sgd" else 0.02
    np.testing.assert_allclose(run.transmit(patterns()["x_test"][:4]), expected, atol=tolerance)


def test_an_e2e_run_of_format_5(tmp_path):
    run, expected, arrays = stored(5, tmp_path)
    np.testing.assert_allclose(run.transmit(arrays["x_test"][:4]), expected["symbols"], atol=1e-4)
    assert run.halves().identity == expected["identity"]


def test_a_launch_of_format_1():
    found = job.read(FORMATS / "launch-1" / "job.json")
    assert (found.machine, found.records) == ("v6e-8", "gs://bucket/a/launch/1798900000")
    assert found.name == f"jaxwir-{sha256(b'gs://bucket/a').hexdigest()[:12]}"  # by which `down` finds its machine


def test_an_index_of_format_1(tmp_path):
    index, files = shutil.copytree(FORMATS / "index-1", tmp_path / "index"), photos(tmp_path / "photos", 7)
    best = jaxwir.open_index(index, run=FORMATS / "3").search(files[4])[0][0]
    assert best == ("/photos/café/4.png", pytest.approx(1), "café")
    assert jaxwir.update_index(tmp_path / "photos", index, run=FORMATS / "3")[1:4] == (7, 0, 0)
    assert store.Store(index).thumbnail(jaxwir.open_index(index).ids[0].item()).startswith(b"\xff\xd8")


def test_a_bundle_of_format_1():
    found, expected = jaxwir.open_bundle(FORMATS / "bundle-1"), np.load(FORMATS / "bundle-1" / "test_vectors.npz")
    packets = found.transmit(expected["pixels"], packed=True)
    np.testing.assert_allclose(found.receive(packets), expected["probabilities"], atol=0.01)
    assert found.manifest["model"] == jaxwir.open_run(FORMATS / "3").halves().identity


def test_every_format_has_a_stored_example():
    kinds = {"": workdir.FORMAT, "index-": store.FORMAT, "bundle-": bundle.FORMAT, "launch-": job.FORMAT}
    expected = {f"{kind}{version + 1}" for kind, latest in kinds.items() for version in range(latest)}
    assert {path.name for path in FORMATS.iterdir()} == expected | {"unfinished"}
