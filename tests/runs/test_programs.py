"""`profile --target`. All but its refusals need JAX's CUDA plugin, and none a GPU."""

import importlib.metadata
import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from support import ROOT, SMALL_VGG, refusal, tiny_flags

import jaxwir
from jaxwir.data.batches import Feed, Window
from jaxwir.data.dataset import Split
from jaxwir.evaluation import counts
from jaxwir.runtime import devices

needs_plugin = pytest.mark.skipif(
    not any("cuda" in entry.name for entry in importlib.metadata.entry_points(group="jax_plugins")),
    reason="needs the cuda extra",
)


def python(*words, cache):
    """The output of a process that has a compilation cache, and none of the tests' settings."""
    variables = {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": str(cache)}
    variables |= {"JAX_COMPILATION_CACHE_DIR": str(cache), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    return subprocess.run([sys.executable, *words], env=variables, text=True, capture_output=True, check=True)


def test_what_cannot_be_compiled_is_refused_in_one_line(capsys, monkeypatch):
    assert "did you mean 'h100'" in refusal(capsys, "profile", "--target=h200")
    assert "one of its cells" in refusal(capsys, "profile", "--target=h100", "--config=study")
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda **_: [])
    assert "pip install '.[cuda]'" in refusal(capsys, "profile", "--target=h100")


def test_the_outline_of_a_window_is_what_a_feed_gives():
    split, mesh = Split(np.zeros((9, 8, 8, 3), np.uint8), np.zeros(9, np.int32), np.zeros(9)), devices.mesh_for(4)
    pair = Feed(split, 4, (0,), mesh).window(0), Window.outline(9, 8, 4, mesh)
    real, outline = ([(x.shape, x.dtype, x.sharding) for x in jax.tree.leaves(window)] for window in pair)
    assert real == outline


@needs_plugin
def test_the_command_counts_each_stage_and_every_pass_of_the_sweep(tmp_path):
    def profile(draws):
        fields = {
            "stages.backbone.epochs": 0,
            "stages.joint.epochs": 0,
            "sweep.estimator": "draw",
            "sweep.draws": draws,
        }
        words = "-m", "jaxwir.main", "profile", "--target=h100", "--json", *tiny_flags(SMALL_VGG | fields)
        done = python(*words, "--config.data.source=/no/such/data", cache=tmp_path)
        assert "Traceback" not in done.stderr
        return json.loads(done.stdout)

    (stage, short), (same, long) = profile(8), profile(80)
    assert [stage["program"], short["program"]] == ["codec", "sweep"]
    assert list(stage) == ["program", "launches", "bytes", "scratch_bytes", "compile_s"]
    assert (stage["launches"], stage["bytes"]) == (same["launches"], same["bytes"])
    assert 5 < long["launches"] / short["launches"] < 10
    assert 5 < long["bytes"] / short["bytes"] < 10
    assert not [*tmp_path.glob("jit__steps*"), *tmp_path.glob("jit__apply*")]


@needs_plugin
def test_the_function_works_once_jax_is_running_and_leaves_its_settings(tmp_path):
    code = """
import jax, jaxwir
jax.numpy.ones(2).sum()
before = dict(jax.config.values)
print(*(cost.program for cost in jaxwir.profile("mec:paper", target="h100") if cost.bytes))
assert jax.config.values == before
"""
    assert python("-c", code, cache=tmp_path).stdout.split() == ["network", "sweep"]


@needs_plugin
def test_the_loop_over_tiles_counts_as_if_every_tile_were_sent(monkeypatch):
    texts, count = [], counts.count
    monkeypatch.setattr(counts, "count", lambda text, trips: texts.append(text) or count(text, trips))
    skipped = "sensing", "rates", "policy_image", "policy_gain", "sensing_again", "classifier_again"
    found = jaxwir.profile(jaxwir.load_config("uav", {f"stages.{name}.epochs": 0 for name in skipped}), target="h100")
    assert [cost.program for cost in found] == ["classifier", "policy_joint", "sweep"]
    assert found[1].launches > count(texts[1].replace("at_most_", "")).launches
