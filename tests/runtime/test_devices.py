"""What jaxwir changes in the process that uses it."""

import json
import os
import subprocess
import sys

import pytest
from support import ROOT

import jaxwir

WATCHED = """
import ctypes, importlib, json, os, pkgutil, sys
import jax

class Libc(ctypes.CDLL):
    def mallopt(self, option, size):
        allocator["mallopt"] = size

def settings():
    return {**os.environ, **jax.config.values, **allocator}

ctypes.CDLL, allocator = Libc, {}
before = settings()
import jaxwir
exec(sys.argv[1])
print(json.dumps([name for name, value in before.items() if settings().get(name) != value] + [
    name for name in (*os.environ, *allocator) if name not in before
]))
"""
TUNED = {"XLA_FLAGS", "jax_num_cpu_devices", "jax_compilation_cache_dir", "mallopt"}


def changed_by(code):
    """The names of the settings that the code changes, in a process that has none of the tests' own."""
    kept = {name: value for name, value in os.environ.items() if name in ("PATH", "HOME", "XDG_CACHE_HOME")}
    environment = kept | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    output = subprocess.check_output([sys.executable, "-c", WATCHED, code], env=environment, text=True)
    return set(json.loads(output.splitlines()[-1]))


def test_the_library_changes_no_setting(workdir):
    code = f"""
for module in pkgutil.walk_packages(jaxwir.__path__, "jaxwir."):
    importlib.import_module(module.name)
assert "onnxruntime" not in sys.modules, "it is imported only once its telemetry is off"
run = jaxwir.open_run({str(workdir)!r})
jaxwir.profile(run.config)
jaxwir.run(run.config, run.path)
"""
    assert changed_by(code) == set()


def test_tune_and_the_command_make_the_same_settings():
    tuned = changed_by("jaxwir.tune()")
    assert tuned >= TUNED
    assert changed_by("from jaxwir.main import main; main(['sweep', 'nowhere'])") == tuned


def test_the_wrong_platform_is_refused_without_tuning(shared, monkeypatch):
    monkeypatch.setenv("JAXWIR_PLATFORM", "tpu")
    with pytest.raises(jaxwir.JaxwirError, match="asks for a tpu"):
        jaxwir.open_run(shared / "run")
