"""The verbs and the Python interface, as a user meets them."""

import csv
import json
import platform
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support import CLASSES, ROOT, patterns, refusal, start, tiny_config

import jaxwir
from jaxwir import config
from jaxwir.config import plugins
from jaxwir.io import sheets
from jaxwir.main import main
from jaxwir.report import results
from jaxwir.runtime import pure
from jaxwir.systems.e2e import assembly
from jaxwir.systems.e2e.report.rows import Row


def rows_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_a_run_learns_and_leaves_its_results(shared):
    rows = {(row["scheme"], float(row["snr_db"])): row for row in rows_of(shared / "run" / "results.csv")}
    assert {scheme for scheme, _ in rows} == {"e2e", "label", "unsplit"}
    assert float(rows["e2e", 20]["top1"]) > 0.85 > 0.6 > float(rows["e2e", -10]["top1"])
    for row in rows.values():
        assert row["images"] == "101"
        assert float(row["top1_low"]) <= float(row["top1"]) <= min(float(row["top1_high"]), float(row["top5"]))
    assert rows["e2e", 0]["training"] == "mixed"
    assert (shared / "run" / "figures" / "top1.pdf").read_bytes().startswith(b"%PDF")
    assert Image.open(shared / "run" / "figures" / "top5.png").width == 1050


def test_the_sweep_agrees_with_its_two_halves_around_a_numpy_channel(shared):
    run, arrays, random = jaxwir.open_run(shared / "run"), patterns(), np.random.default_rng(0)
    z, labels = run.transmit(arrays["x_test"]).repeat(40, 0), arrays["y_test"].repeat(40)
    gain, noise = (random.normal(size=(*shape, 2)) @ [1, 1j] / np.sqrt(2) for shape in ((len(z), 1), z.shape))
    received = (gain * z + noise) * gain.conj() / (np.abs(gain) ** 2 + 1)
    expected = np.mean(run.receive(received).probabilities.argmax(1) == labels)
    for estimator in ("auto", "draw"):
        (row,) = run.sweep(0, draws=40, estimator=estimator, baselines=False, save=False)
        assert row.top1 == pytest.approx(expected, abs=0.03)


def test_sweep_adds_to_the_results_and_loses_none(workdir, capsys):
    assert main(["sweep", str(workdir), "--snr_db", "-5:5:5"]) == 0
    assert re.findall(r"^ *(-?\d+) ", capsys.readouterr().out, re.MULTILINE) == ["-5", "0", "5"]
    assert main(["sweep", str(workdir), "--snr_db=3", "--channel=rician", "--channel.pilots=2"]) == 0
    ours = [
        (r.channel, r.symbols, r.estimator, r.snr_db) for r in jaxwir.open_run(workdir).results if r.scheme == "e2e"
    ]
    assert ours == [
        *(("rayleigh, equalizer=mmse", 8, "weighted", snr_db) for snr_db in (-10, -5, 0, 5, 20)),
        ("rician, equalizer=mmse, k_factor=4, pilots=2", 10, "drawn", 3),
    ]


def test_sweep_never_drops_a_column_that_the_user_added(workdir, capsys):
    text = "".join(f"{line},mine\n" for line in (workdir / "results.csv").read_text().splitlines())
    (workdir / "results.csv").write_text(text)
    assert "would lose your column 'mine'" in refusal(capsys, "sweep", workdir)
    assert (workdir / "results.csv").read_text() == text


def test_a_fixed_training_snr_is_matched_only_at_that_snr(workdir):
    manifest = json.loads((workdir / "run.json").read_text())
    manifest["config"]["train_snr_db"] = 0
    (workdir / "run.json").write_text(json.dumps(manifest))
    rows = jaxwir.open_run(workdir).sweep(baselines=False)
    assert [row.training for row in rows] == ["fixed", "matched", "fixed"]
    assert "fixed training SNR (0 dB)" in (workdir / "report.html").read_text()


def test_pilots_are_charged_to_b():
    assert assembly.Assembly(config.check(tiny_config({"channel.pilots": 3})), 2).data_symbols == 5


def test_predict_names_the_class_and_goes_on_past_a_bad_file(shared, tmp_path, capsys):
    files = [str(tmp_path / f"{index}.png") for index in range(3)]
    for file, image in zip(files, patterns()["x_test"], strict=False):
        Image.fromarray(image).save(file)
    assert main(["predict", str(shared / "run"), *files, "--json", "--channel=awgn"]) == 0
    assert [record["label"] for record in json.loads(capsys.readouterr().out)] == CLASSES[:3]

    assert main(["predict", str(shared / "run"), str(tmp_path / "gone.png"), *files, "--channel=awgn"]) == 1
    out, err = capsys.readouterr()
    assert out.startswith(f"{files[0]}: 10 (")
    assert "gone.png: no such file" in err


def test_a_report_compares_runs_and_keeps_their_text_as_text(workdir, tmp_path):
    other = shutil.copytree(workdir, tmp_path / "_$x^$ <script>")
    assert main(["report", str(workdir), str(other)]) == 0
    page = (tmp_path / "comparison" / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "&lt;b&gt;bold" in page
    assert not re.search(r"<script|<b>|(src|href)=\"(?!data:)", page)
    assert sheets.to_csv(["name"], [["=1+1"], [-5.0]]) == "name\n[=1+1]\n-5.0\n"


def test_results_saved_by_a_spreadsheet_read_the_same(workdir):
    path = workdir / "results.csv"
    clean, lines = results.read(path, Row), list(csv.reader(path.read_text().splitlines()))
    header, *body = (";".join(re.sub(r"(?<=\d)\.", ",", cell) for cell in reversed(line)) for line in lines)
    path.write_bytes("\r\n".join(["\ufeffMy results", header.upper(), ";;", *body, ""]).encode())
    assert results.read(path, Row) == clean
    path.write_text("\n".join([header, body[0].replace(";101;", ";101,0;").replace("-", "\N{MINUS SIGN}")]))
    assert results.read(path, Row) == clean[:1]
    for cell in ("many", "10.000", "nan"):
        path.write_text("\n".join([header, body[0].replace(";101;", f";{cell};")]))
        with pytest.raises(jaxwir.JaxwirError, match=f"line 2: cannot read images from '{cell}'"):
            results.read(path, Row)


def test_profile_prints_every_cut(capsys):
    assert main(["profile", "--config=configs/e2e.py:small", "--json"]) == 0
    cuts = json.loads(capsys.readouterr().out)
    assert [cut["cut"] for cut in cuts] == list(range(1, len(cuts) + 1))
    assert main(["profile", "--config=e2e:small"]) == 0
    assert f"{cuts[-1]['device_macs']:,}" in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize("preset", ["quick", "small", "fast", "paper"])
def test_every_preset_fits_together(preset):
    settings = config.check(jaxwir.load_config(f"e2e:{preset}"))
    assembly.Assembly(settings, 100).check()
    wanted = [name for name in ("backbone", "codec", "joint") if settings["stages"][name]["epochs"]]
    assert [stage.name for stage in assembly.Assembly(settings, 2).stages()] == wanted
    assert wanted[:2] == ["backbone", "codec"]


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--config.symbls=4", "did you mean 'symbols'"),
        ("--config.model.cut=4", "did you mean 'cut'"),
        ("--config.backbone.dept=4", "did you mean 'depth'"),
        ("--config.backbone.depth=deep", "backbone.depth must be of type int"),
        ("--config.cut=99", "cut must be from 1 to 3"),
        ("--config.cut=0", "cut must be"),
        ("--config.symbols=0", "symbols must be"),
        ("--config.symbols=1.5", "symbols must be a whole number"),
        ("--config.channel.pilots=999", "leaves none"),
        ("--config.channel.name=raleigh", "did you mean 'rayleigh'"),
        ("--config.backbone.name=vgg16", "did you mean 'VGG16'"),
        ("--config.data.source=embedded:mnist", "did you mean 'embedded:fashion_mnist'"),
        (f"--config={ROOT}/jaxwir/errors.py", "defines no get_config"),
        ("--config.train_snr_db=20:0", "train_snr_db must be"),
        ("--config.stages.joint.learning_rate=nan", "learning_rate must be"),
        ("--config.data.source=/no/such/folder", "/no/such/folder does not exist"),
        ("--config=configs/e2e.py:huge", "no preset 'huge'"),
        ("--config=elsewhere/e2e.py", "no config file"),
        ("--work=x", "unrecognized arguments: --work=x; see `jaxwir train --help`"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_no_folder(tmp_path, capsys, monkeypatch, flag, words):
    monkeypatch.setattr(pure, "initialise", None)
    assert words in refusal(capsys, flag, f"--workdir={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


def test_every_built_in_part_is_where_its_name_points():
    for kind, (module, *names) in plugins.BUILT_IN.items():
        for name in names:
            found = plugins.resolve(kind, plugins.full_name(kind, name))
            assert f"{found.__module__}.".startswith(f"{module}.")
            assert found.__name__ == name


def test_python_takes_runs_for_their_folders_names_for_configs_and_pictures_of_any_sizes(workdir, tmp_path):
    run, random = jaxwir.open_run(workdir), np.random.default_rng(0)
    assert jaxwir.write_report(run) == workdir / "report.html"
    assert jaxwir.dry_run("mec:quick", tmp_path / "a") == jaxwir.dry_run(jaxwir.load_config("mec"), tmp_path / "a")
    pictures = [random.integers(0, 256, shape, np.uint8) for shape in ((20, 30, 3), (9, 9))]
    np.testing.assert_allclose(run.transmit(pictures), [run.transmit(each)[0] for each in pictures], atol=1e-4)


def test_a_studys_figure_is_removed_by_giving_it_nothing():
    assert "fig4" in jaxwir.load_config("study").figures
    assert "fig4" not in jaxwir.load_config("study", {"figures.fig4": ""}).figures
    with pytest.raises(jaxwir.JaxwirError, match="fig5 to remove"):
        jaxwir.load_config("study", {"figures.fig5": None})


def test_a_field_misspelt_in_python_is_refused(tmp_path):
    misspelt = jaxwir.load_config()
    misspelt.data.sorce = "tfds:cifar100"
    with pytest.raises(jaxwir.JaxwirError, match=r"did you mean 'data\.source'"):
        jaxwir.run(misspelt, tmp_path)


def test_help_and_reports_import_no_jax(workdir):
    code = "import sys; from jaxwir.main import main; main(['report', sys.argv[1]]); sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, workdir], cwd=ROOT, check=False).returncode == 0


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has the setting")
@pytest.mark.parametrize("own", ["", "glibc.malloc.arena_max=4"])
def test_the_command_asks_for_huge_pages_unless_the_user_tuned_the_allocator(tmp_path, monkeypatch, own):
    config = tmp_path / "it's a config.py"
    config.write_text("import os\ndef get_config(): raise ValueError(os.environ['GLIBC_TUNABLES'])")
    monkeypatch.setenv("GLIBC_TUNABLES", own) if own else monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    _, said = start(f"--config={config}", stderr=subprocess.PIPE).communicate()
    assert (own or "glibc.malloc.hugetlb=1") in said
