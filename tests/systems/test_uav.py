"""The drone system's quick preset, through the verbs and the Python interface."""

import csv
import json
import re
import shutil

import jax
import numpy as np
import pytest
from PIL import Image
from skimage import metrics
from support import refusal

import jaxwir
from jaxwir import config
from jaxwir.data import scenes, sources
from jaxwir.main import main
from jaxwir.nn.pretrained import standardise
from jaxwir.runs.workdir import Workdir
from jaxwir.systems.uav import orders, trials
from jaxwir.systems.uav.assembly import Assembly
from jaxwir.systems.uav.model import to_pixels
from jaxwir.systems.uav.report import rows as uav_rows

pytestmark = pytest.mark.xdist_group("drone")

GAINS_DB = [-30, -20, -10, 0, 10, 20, 30]


@pytest.fixture(scope="module")
def run(drone):
    return jaxwir.open_run(drone)


@pytest.fixture(scope="module")
def test_images():
    return sources.load(sources.SCENES, 48).test


@pytest.fixture
def copy(drone, tmp_path):
    return shutil.copytree(drone, tmp_path / "copy")


def at(rows, policy):
    return [row for row in rows if (row.policy, row.gains) == (policy, "fixed")]


def test_the_policy_finds_the_planted_blocks_and_sends_more_at_higher_gains(run):
    unseen = scenes.compose(sources.load(sources.SAMPLE, 12).test, 200, seed=5)
    low, high = (run.predict(unseen.images, gain_db) for gain_db in (-30, 30))
    for found in (low, high):
        assert unseen.planted[found.mask].mean() > 0.85  # chance is 0.25
    assert low.blocks.mean() + 0.5 < high.blocks.mean()


def test_the_results_are_tidy_and_add_up(run):
    with (run.path / "results.csv").open() as file:
        assert next(csv.reader(file))[:6] == ["policy", "gain_db", "blocks", "bits", "latency_s", "top1"]
    learned = at(run.results, "learned")
    assert [row.gain_db for row in learned] == GAINS_DB
    assert uav_rows.SIX == orders.NAMES
    for policy in uav_rows.POLICIES:
        for row, ours in zip(at(run.results, policy), learned, strict=True):
            assert row.latency_s == pytest.approx(row.bits / (1e5 * np.log2(1 + 10 ** (3.03 + row.gain_db / 10))), 1e-4)
            assert row.lead_low <= row.lead == pytest.approx(ours.top1 - row.top1)
            assert row.bits <= ours.bits
            if policy in uav_rows.SIX:
                assert row.blocks == ours.blocks
                assert row.bits == pytest.approx(16 + 32 + row.blocks * 4 * 33 * 8)
                assert row.lead_low > 0
    (faded,) = (row for row in run.results if (row.policy, row.gains) == ("learned", "fading"))
    assert learned[0].blocks < faded.blocks < learned[-1].blocks

    counts = [r for r in uav_rows.read(Workdir(run.path), uav_rows.CountRow) if (r.policy, r.gain_db) == ("learned", 0)]
    assert sum(row.images * row.blocks for row in counts) / 500 == pytest.approx(learned[3].blocks)
    assert sum(row.correct for row in counts) / 500 == pytest.approx(learned[3].top1)
    budgets = uav_rows.read(Workdir(run.path), uav_rows.BudgetRow)
    assert len({row.top1 for row in budgets if row.blocks == 16}) == 1
    assert all(row.bits == 48 + row.blocks * 4 * 33 * 8 for row in budgets)


def test_the_sweep_equals_sending_every_image_under_every_policy(run, test_images):
    learned, by_rows = run.predict(test_images.images, -20), at(run.results, "rows")[1]
    assert np.mean(learned.probabilities.argmax(1) == test_images.labels) == pytest.approx(
        at(run.results, "learned")[1].top1, abs=0.005
    )
    masks = np.arange(16) < learned.blocks[:, None]
    logits = run._model.collect(
        lambda model, _, x, masks: model.receive(model.transmit(x, masks)), (test_images.images, masks)
    )
    assert np.mean(logits.argmax(1) == test_images.labels) == pytest.approx(by_rows.top1, abs=0.005)


def test_a_jpeg_that_does_not_fit_is_a_wrong_answer(run, test_images):
    right, bits = trials.send_jpegs(run._model, test_images[np.arange(40)], np.tile([8, 10**6], (40, 1)))
    assert not right[:, 0].any()
    assert not bits[:, 0].any()
    assert right[:, 1].mean() > 0.8


def test_reconstruction_improves_with_rate_and_beats_the_linear_one(run, test_images):
    rates = uav_rows.read(Workdir(run.path), uav_rows.RateRow)
    assert [row.rate for row in rates] == [0.1, 0.2, 0.3, 0.4]
    assert (np.diff([row[1:5] for row in rates], axis=0) > 0).all()
    assert all(row.deep_psnr_db > row.linear_psnr_db and row.deep_ssim > row.linear_ssim for row in rates)

    phi = run.weights()["rates.0.sampler.kernel"].reshape(108, -1)
    cells = standardise(test_images.images).reshape(-1, 8, 6, 8, 6, 3).swapaxes(2, 3)
    projected = (cells.reshape(-1, 108) @ phi @ np.linalg.pinv(phi)).reshape(cells.shape).swapaxes(2, 3)
    pairs = zip(test_images.images, np.asarray(to_pixels(projected.reshape(-1, 48, 48, 3))), strict=True)
    assert np.mean([metrics.peak_signal_noise_ratio(*pair) for pair in pairs]) == pytest.approx(
        rates[0].linear_psnr_db, abs=0.05
    )


def test_each_stage_changes_its_own_parts_and_no_others(run):
    expected = {
        "rates": {"rates"},
        "classifier": {"classifier"},
        "policy_image": {"policy.image", "policy.joint"},
        "policy_gain": {"policy.gain", "policy.joint"},
        "policy_joint": {"policy.image", "policy.gain", "policy.joint"},
        "sensing_again": {"sensing"},
        "classifier_again": {"classifier"},
    }
    before = run.weights("sensing")
    for stage, parts in expected.items():
        after = run.weights(stage)
        changed = [name for name in after if not np.array_equal(after[name], before[name])]
        assert {re.match(r"(policy\.)?\w+", name)[0] for name in changed} == parts
        assert not any("sampler" in name for name in changed)
        before = after
    (events,) = (run.path / "tensorboard" / "policy_joint").iterdir()
    assert all(f"train/{tag}".encode() in events.read_bytes() for tag in ("entropy", "blocks", "reward"))


def test_the_two_halves_talk_in_the_bytes_that_are_billed(run, test_images):
    images = test_images.images[:8]
    whole, messages = run.predict(images, 10), run.transmit(images, 10)
    assert [8 * len(message) for message in messages] == whole.bits.tolist()
    answer = run.receive(messages)
    np.testing.assert_allclose(answer.probabilities, whole.probabilities, atol=0.02)
    sent = whole.mask.repeat(12, 1).repeat(12, 2)
    assert np.abs(answer.pictures[sent].astype(int) - images[sent]).mean() < 5
    assert (answer.pictures[~sent] == [124, 116, 104]).all()
    with pytest.raises(jaxwir.JaxwirError, match="bytes of one message"):
        run.receive(images)


def test_predict_gives_the_label_blocks_bits_and_latency(run, test_images, tmp_path, capsys):
    Image.fromarray(test_images.images[1]).save(file := str(tmp_path / "scene.tif"))
    assert main(["predict", str(run.path), file, "--gain_db", "-30", "--json"]) == 0
    (record,) = json.loads(capsys.readouterr().out)
    assert record["label"] == run.classes[test_images.labels[1]]
    assert record["bits"] == 48 + 1056 * np.sum(record["mask"]) == 48 + 1056 * record["blocks"]
    assert record["latency_s"] == pytest.approx(record["bits"] / 105e3, rel=1e-3)
    assert main(["predict", str(run.path), file, "--gain_db=-30"]) == 0
    assert f"bits: {record['bits']:,}, latency:" in capsys.readouterr().out


def test_sweep_adds_rows_and_a_report_compares_runs(copy, run, tmp_path, capsys):
    assert main(["sweep", str(copy), "--gain_db=-25,0", "--budgets=3"]) == 0
    assert re.search(r"gain \(dB\) +-25 +0 +fading", capsys.readouterr().out)
    after = at(jaxwir.open_run(copy).results, "saliency")
    assert [row.gain_db for row in after] == sorted([-25, *GAINS_DB])
    assert after[4] == at(run.results, "saliency")[3]
    assert {row.blocks for row in uav_rows.read(Workdir(copy), uav_rows.BudgetRow)} == {1, 2, 3, 4, 16}

    manifest = json.loads((copy / "run.json").read_text())
    manifest["data"]["classes"][0] = "<b>$x^$"
    (copy / "run.json").write_text(json.dumps(manifest))
    page = jaxwir.write_report([run.path, copy], tmp_path / "both").read_text()
    assert "synthetic scenes" in page
    assert not re.search(r"<b>|(src|href)=\"(?!data:)", page)
    kinds = "counts", "budgets", "reconstructions", "blocks"
    names = {"gains", *(f"{kind}_{index}" for kind in kinds for index in (1, 2))}
    assert {file.stem for file in (tmp_path / "both" / "figures").glob("*.pdf")} == names


def test_a_sweep_of_other_gains_compiles_nothing(run, caplog):
    run.sweep([-30, 0], baselines=False, save=False)
    with jax.log_compiles():
        run.sweep([-29, 1, 17], baselines=False, save=False)
    assert "Compiling" not in caplog.text


def test_rates_that_were_never_trained_are_not_reported(copy):
    manifest = json.loads((copy / "run.json").read_text())
    manifest["config"]["stages"]["rates"]["epochs"] = 0
    (copy / "run.json").write_text(json.dumps(manifest))
    (copy / "details" / "rates.csv").unlink()
    jaxwir.open_run(copy).sweep(0)
    assert [row.rate for row in uav_rows.read(Workdir(copy), uav_rows.RateRow)] == [0.3]


def test_a_finished_run_is_neither_trained_nor_swept_again(copy, monkeypatch):
    monkeypatch.setattr(trials, "survey", None)
    monkeypatch.setattr(Assembly, "first_weights", None)
    before = (copy / "results.csv").read_bytes()
    assert main(["--config=configs/uav.py", f"--workdir={copy}"]) == 0
    assert (copy / "results.csv").read_bytes() == before


def test_what_belongs_to_the_other_system_is_refused(run, shared, capsys):
    assert "--snr_db does not apply to the uav system" in refusal(capsys, "predict", run.path, "x.png", "--snr_db=3")
    assert "--gain_db does not apply to the e2e system" in refusal(capsys, "sweep", shared / "run", "--gain_db=3")
    assert "cannot compare e2e runs with uav runs" in refusal(capsys, "report", run.path, shared / "run")
    assert "has no cut" in refusal(capsys, "profile", run.path)
    assert "whose system is 'uav', not 'e2e'" in refusal(capsys, f"--workdir={run.path}")
    assert "cannot read the gains" in refusal(capsys, "sweep", run.path, "--gain_db=loud")


@pytest.mark.parametrize("preset", ["quick", "small", "fast", "paper"])
def test_every_preset_fits_together(preset):
    parts = Assembly(config.check(jaxwir.load_config(f"uav:{preset}")), 30)
    side = parts.settings.data.image_size

    def answer(images):
        model = parts.builder()()
        model.eval()
        return model.try_all(images, model.select(images, np.zeros(2)))

    assert jax.eval_shape(answer, jax.ShapeDtypeStruct((2, side, side, 3), np.uint8)).shape == (2, 30)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("data.image_size=150", "grid=4 does not divide data.image_size=150; 144 would do"),
        ("sensing.cell=5", "sensing.cell=5 does not divide"),
        ("sensing.rate=1.5", "sensing.rate must be"),
        ("sensing.other_rates=0.1,high", "must be a list"),
        ("symbols=4", "no field 'symbols'"),
        ("system=boat", "no system 'boat'"),
        ("reward.name=exponentail", "exponentail"),
        ("reward.decy=1", "did you mean 'decay'"),
        ("classifier.units=3", "a ResNet needs units such as"),
        ("policy.per_block=false", "set reinforce.guess_weight=0"),
        ("link.gains_db=1:300", "gains must be"),
        ("stages.classifier.epochs=0", "never learn"),
        ("pretrained.policy=no/such.safetensors", "do not exist"),
        ("pretrained.policy=hf:not a name", "reading the weights hf:not a name failed"),
    ],
)
def test_a_mistake_is_one_line_and_does_not_bind_the_workdir(tmp_path, capsys, flag, words):
    assert words in refusal(capsys, "--config=configs/uav.py", f"--config.{flag}", f"--workdir={tmp_path}")
    assert not (tmp_path / "run.json").exists()
