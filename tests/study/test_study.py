"""A study: its cells against runs of their own, its pooled rows against NumPy, and what it does when run again."""

import csv
import shutil

import numpy as np
import pytest
from PIL import Image
from support import assert_same_weights, refusal, tiny_study

import jaxwir
from jaxwir import channels, config
from jaxwir.data import jpegs
from jaxwir.data.dataset import Split
from jaxwir.evaluation import estimators, sweep
from jaxwir.main import main
from jaxwir.report import results
from jaxwir.report.tables import Table
from jaxwir.study.grid import Grid
from jaxwir.systems.e2e import digital

pytestmark = pytest.mark.xdist_group("study")

TWIN = "vgg-gdn-cut1-b8-snr-5to20-seed0"
FAULTY = """
import jax.numpy as jnp
from flax import nnx
from jaxwir.nn import codecs

def unstable(*, shape, symbols, rngs, gain=float("inf")):
    encoder, decoder = codecs.dense(shape=shape, symbols=symbols, hidden=8, rngs=rngs)
    return encoder, nnx.Sequential(decoder, Scale(gain))

class Scale(nnx.Module):
    def __init__(self, gain): self.gain = gain
    def __call__(self, x): return self.gain * x
"""


@pytest.fixture(scope="module")
def study(shared, tmp_path_factory):
    return jaxwir.run(tiny_study(), tmp_path_factory.mktemp("study"), data=shared / "data.npz")


@pytest.fixture
def copy(study, tmp_path):
    return shutil.copytree(study.path, tmp_path / "copy")


def scores(study, cell, snr_db):
    (file,) = (*study.path.glob(f"cells/{cell}/scores.npz"), *study.path.glob(f"backbones/*/{cell}.npz"))
    with np.load(file) as arrays:
        return arrays["scores"][0, arrays["snr_db"].tolist().index(snr_db)].astype(float)


def test_a_cell_is_the_run_that_its_config_would_give_alone(study, lone, shared):
    cell = jaxwir.open_run(study.cells[TWIN])
    for stage in ("backbone", "codec", "joint"):
        assert_same_weights(cell.weights(stage), lone.weights(stage))
    names = {"e2e": TWIN, "label": "vgg-label-b8-seed0", "unsplit": "vgg-unsplit-seed0"}
    for row in (row for row in lone.results if row.snr_db != -10):
        assert scores(study, names[row.scheme], row.snr_db).mean() == pytest.approx(row.top1, abs=2e-3)
    other = jaxwir.open_run(study.cells["vgg-gdn-cut1-b8-snr0-seed0"]).weights("codec")
    assert np.abs(other["encoder.conv.kernel"] - cell.weights("codec")["encoder.conv.kernel"]).max() > 1e-3


def test_rows_pool_the_seeds_and_pair_the_images(study):
    rows = {(r.figure, r.scheme, r.training, r.snr_db): r for r in study.results}
    row, reference = rows["curve", "ae", "mixed", 0], rows["curve", "e2e", "mixed", 0]
    own, theirs = (
        np.array([scores(study, f"vgg-{codec}-cut1-b8-snr-5to20-seed{seed}", 0) for seed in (0, 1)])
        for codec in ("dense", "gdn")
    )
    gaps = (own - theirs).mean(0)
    assert (row.against, row.seeds, row.images, reference.gap) == ("e2e", 2, 101, None)
    assert (row.top1, row.top1_sd) == pytest.approx((own.mean(), own.mean(1).std(ddof=1)), abs=1e-6)
    assert (row.gap, row.gap_sd) == pytest.approx((gaps.mean(), (own - theirs).mean(1).std(ddof=1)), abs=1e-6)
    assert row.gap_low < gaps.mean() - 1.9 * gaps.std() / 101**0.5
    assert row.gap_high - row.gap_low < row.top1_high - row.top1_low + reference.top1_high - reference.top1_low
    assert rows["regimes", "e2e", "matched", 0].against == "e2e"


def test_a_paired_interval_of_fractional_scores_covers_the_truth():
    random, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        ease = random.beta(0.5, 0.5, 200)
        found = estimators.paired_difference(random.binomial(4, ease) / 4, random.binomial(4, 0.9 * ease) / 4)
        covered += found.low <= 0.05 <= found.high
    assert 940 <= covered <= 985


def test_every_figure_comes_as_pdf_csv_and_latex(study):
    for name in ("curve", "regimes", "table1"):
        assert (study.path / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        with (study.path / "figures" / f"{name}.csv").open() as file:
            lines = len(list(csv.DictReader(file)))
        assert (study.path / "figures" / f"{name}.tex").read_text().count("\\\\\n") == lines + 1
    page = (study.path / "report.html").read_text()
    assert "=&lt;i&gt;AE_1 &amp; 100%, mixed training SNR (-5 to 20 dB)" in page
    assert "e2e, matched training SNR" in page
    assert r"=\textless{}i\textgreater{}AE\_1 \& 100\%" in (study.path / "figures" / "table1.tex").read_text()
    assert "[=<i>AE_1 & 100%]" in (study.path / "results.csv").read_text()
    assert r"{[}a] \textbackslash{}input\{x\} & $-$1.5 \\" in Table("", ["[a] \\input{x}", "-1.5"], []).to_latex()


def test_results_read_the_same_after_a_spreadsheet_grouped_their_digits(study, tmp_path):
    rows = [row._replace(device_macs=3_566_080) for row in study.results]
    results.write(file := tmp_path / "results.csv", rows)
    clean = file.read_text()
    for grouped in ('"3,566,080"', "3.566.080", "3\xa0566\xa0080"):
        file.write_text(clean.replace("3566080", grouped))
        assert results.read(file, type(rows[0])) == rows


def test_running_again_does_only_what_is_missing(study, copy, shared, capsys):
    assert jaxwir.dry_run(tiny_study(), copy) == [f"0 of 12 cells are missing from {copy}"]
    shutil.rmtree(copy / "cells" / "vgg-dense-cut1-b8-snr-5to20-seed1")
    wider = tiny_study({"figures.regimes.snr_db": "0,7", "figures.regimes.train_snr_db": "-5:20,0", "seeds": "1"})
    assert jaxwir.dry_run(wider, copy)[:-1] == [
        "train the codec of vgg-dense-cut1-b8-snr-5to20-seed1 on vgg-seed1, cut 1",
        "train the whole of vgg-dense-cut1-b8-snr-5to20-seed1",
        "measure vgg-dense-cut1-b8-snr-5to20-seed1",
        "measure vgg-gdn-cut1-b8-snr-5to20-seed1",
        "measure vgg-gdn-cut1-b8-snr0-seed1",
    ]
    capsys.readouterr()
    again = jaxwir.run(wider, copy, data=shared / "data.npz")
    assert "backbone:" not in capsys.readouterr().err
    assert {row.training for row in again.results if row.figure == "regimes"} == {"mixed", "fixed"}
    for cell in (f"vgg-{codec}-cut1-b8-snr-5to20-seed1" for codec in ("dense", "gdn")):
        np.testing.assert_allclose(scores(again, cell, 0).mean(), scores(study, cell, 0).mean(), atol=5e-3)

    assert main(["report", str(copy)]) == 0
    assert "fixed training SNR (0 dB)" in capsys.readouterr().out
    assert "its runs are the folders in" in refusal(capsys, "sweep", copy)


@pytest.mark.parametrize("field", ["backbones.vgg.width", "stages.joint.epochs", "channel.pilots", "augment.shift"])
def test_a_change_to_trained_cells_is_refused(copy, field):
    with pytest.raises(jaxwir.JaxwirError, match=f"{field.split('.')[-1]} is .*, not 2"):
        jaxwir.run(tiny_study({field: 2}), copy)


def test_a_failed_cell_does_not_stop_the_rest(study, copy, shared, tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTY)
    monkeypatch.syspath_prepend(tmp_path)
    shutil.rmtree(copy / "cells" / (spared := "vgg-dense-cut1-b8-snr-5to20-seed0"))
    added = {"seeds": [0], "codecs.bad.name": "faulty:unstable", "figures.curve.schemes": "e2e,bad,deep,ae"}
    for name, codec, cut in (("bad", "bad", 1), ("deep", "gdn", 9)):
        added |= {f"schemes.{name}.backbone": "vgg", f"schemes.{name}.codec": codec, f"schemes.{name}.cut": cut}
    with pytest.raises(jaxwir.JaxwirError, match="2 of 5 cells failed"):
        jaxwir.run(tiny_study(added), copy, data=shared / "data.npz")

    deep, bad = (copy / "failures.txt").read_text().splitlines()
    assert "cut must be from 1 to 2" in deep
    assert bad.startswith("vgg-bad-cut1-b8-snr-5to20-seed0: the loss or the weights became NaN")
    assert "These cells failed" in (copy / "report.html").read_text()
    assert_same_weights(*(jaxwir.open_run(folder / "cells" / spared).weights() for folder in (copy, study.path)))
    with pytest.raises(jaxwir.JaxwirError, match="1 of 5 cells would fail"):
        jaxwir.dry_run(tiny_study(added), copy)
    mended = tiny_study(added | {"codecs.bad.gain": 1, "schemes.deep.cut": 1})
    assert jaxwir.dry_run(mended, copy)[0].startswith("train the codec of vgg-bad")


class Brightness:
    """A stand-in network that tells dark pictures from bright ones."""

    def collect(self, _function, inputs, **_):
        pictures = inputs[0][np.arange(len(inputs[0]))]
        return None, np.where((pictures.mean((1, 2, 3)) > 128) == inputs[1], 0, 1)


def test_jpeg_is_right_when_it_fits_and_its_fade_carries_its_rate():
    labels, link, symbols = np.arange(400) % 2, channels.Link(channels.rayleigh), 16
    images = np.broadcast_to(np.uint8(60 + 140 * labels)[:, None, None, None], (400, 8, 8, 3))
    least = max(jpegs.bits(jpegs.encode(Image.fromarray(image), 3)) for image in images[:2])
    baseline, snr_db = digital.Jpeg(Brightness(), *[Split(images, labels, labels)] * 2), np.array([-30.0, 10, 20])
    for weighted in (True, False):
        found, choices = baseline.scores(*sweep.plan(link, snr_db, 20, weighted=weighted), symbols, 0)
        assert [choice.bits for choice in choices[1:]] == [least] * 2
        outage = 1 - np.exp(-(2 ** (least / symbols) - 1) / 10 ** (snr_db / 10))
        np.testing.assert_allclose(found[0].mean(1), 1 - outage, atol=0.02)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("figures.fig2a.schemes=e2e,jpg", "did you mean 'jpeg'?"),
        ("figures.mine.x=symbols", "lacks figures.mine.schemes"),
        ("figures.fig4.symbol=8", "did you mean 'figures.fig4.symbols'?"),
        ("figures.fig4.train_snr_db=same", "cannot read the SNRs"),
        ("schemes.My/Own.cut=1", "a name in schemes takes"),
        ("schemes.label.cut=2", "must be 0 for a baseline"),
        ("backbones.vgg.widht=8", "did you mean 'width'?"),
        ("stages.codec.epochs=0", "share that stage"),
        ("seeds=", "1 to 100 whole numbers"),
        ("figures.fig2a.snr_db=0:30:0.01", "at most 201 SNRs"),
    ],
)
def test_a_mistake_in_a_study_gets_one_line(capsys, tmp_path, flag, words):
    assert words in refusal(capsys, "--config=study", f"--config.{flag}", f"--workdir={tmp_path / 'a'}")
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize("preset", ["small", "fast", "paper"])
def test_every_preset_has_the_papers_figures_with_matched_training(preset):
    grid = Grid(config.check(jaxwir.load_config(f"study:{preset}")))
    assert {point.figure for point in grid.points} == {"fig2a", "fig2b", "fig3a", "fig3b", "fig4"}
    assert {point.training for point in grid.points} == {"matched", "none"}
