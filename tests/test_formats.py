"""A run stored by each released format still opens, and gives what it gave."""

import shutil

import numpy as np
from support import ROOT, patterns

import jaxwir
from jaxwir import workdir


def stored(version, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "formats" / str(version), tmp_path / "run")
    return jaxwir.open_run(folder), np.load(folder / "expected.npz"), patterns()


def assert_sweeps_as_before(run, arrays):
    before, after = run.results, run.sweep(data=arrays)
    np.testing.assert_allclose([row.top1 for row in after], [row.top1 for row in before], atol=0.02)


def test_an_e2e_run_of_format_1(tmp_path):
    run, expected, arrays = stored(1, tmp_path)
    symbols = run.transmit(arrays["x_test"][:4])
    np.testing.assert_allclose(symbols, expected["symbols"], atol=1e-4)
    np.testing.assert_allclose(run.receive(symbols).probabilities, expected["probabilities"], atol=1e-4)
    assert_sweeps_as_before(run, arrays)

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


def test_every_format_has_a_stored_run():
    assert sorted(int(path.name) for path in (ROOT / "tests" / "formats").iterdir()) == [*range(1, workdir.FORMAT + 1)]
