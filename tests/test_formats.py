"""A run stored by each released format still opens, and gives what it gave."""

import shutil

import numpy as np
import pytest
from support import ROOT, patterns

import jaxwir


@pytest.mark.parametrize("stored", sorted((ROOT / "tests" / "formats").iterdir()), ids=lambda path: path.name)
def test_a_stored_run_opens_whole(stored, tmp_path):
    run = jaxwir.open_run(shutil.copytree(stored, tmp_path / "run"))
    expected, arrays = np.load(stored / "expected.npz"), patterns()
    symbols = run.transmit(arrays["x_test"][:4])
    np.testing.assert_allclose(symbols, expected["symbols"], atol=1e-4)
    np.testing.assert_allclose(run.receive(symbols).probabilities, expected["probabilities"], atol=1e-4)

    before = run.results
    after = run.sweep(data=arrays)
    np.testing.assert_allclose([row.top1 for row in after], [row.top1 for row in before], atol=0.02)
