"""Reports name the model that was trained."""

import json
import shutil

import pytest
from support import ROOT

import jaxwir
from jaxwir.runs import page


@pytest.mark.parametrize(
    ("backbone", "codec", "name"),
    [
        ({}, "jaxwir.nn.codecs:gdn", "E2E-WIR-P"),
        ({"excite": False}, "jaxwir.nn.codecs:gdn", "PyramidNet with the gdn codec"),
        ({}, "jaxwir.nn.codecs:linear", "SE-PyramidNet with the linear codec"),
        ({"name": "jaxwir.nn.backbones:WideNet"}, "jaxwir.nn.codecs:linear", "WideNet with the linear codec"),
        ({"name": "mine:PyramidNet"}, "mine:gdn", "mine:PyramidNet with the mine:gdn codec"),
    ],
)
def test_tables_and_figures_name_the_backbone_and_the_codec(tmp_path, monkeypatch, backbone, codec, name):
    run = shutil.copytree(ROOT / "tests" / "formats" / "1", tmp_path / "run")
    manifest = json.loads((run / "run.json").read_text())
    manifest["config"]["backbone"] |= backbone
    manifest["config"]["codec"]["name"] = codec
    (run / "run.json").write_text(json.dumps(manifest))
    labels = []

    def render(figures):
        labels.extend(figure.legends[0].texts[0].get_text().replace("\n", " ") for _, figure in figures)
        return {}

    monkeypatch.setattr(page.style, "render", render)
    assert f"run: {name}, " in jaxwir.write_report(run).read_text()
    assert [label.partition(",")[0] for label in labels] == [name, name]
