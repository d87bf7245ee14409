"""A GPU or four simulated CPU devices, a private compilation cache, and the trained runs that many tests share."""

import gc
import os
import shutil
import tempfile
import uuid
from pathlib import Path

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes share a GPU
os.environ["OMP_NUM_THREADS"] = "1"  # the workers share the cores, and idle threads spin
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Google's clients get no credentials, and no address but a closed port on loopback, until a test starts a server.
os.environ.update(dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), "127.0.0.1:9"))
os.environ.update(STORAGE_EMULATOR_HOST="http://127.0.0.1:9", FSSPEC_GCS_TOKEN="anon", NO_GCE_CHECK="true")
os.environ.update(GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false", no_proxy=f"127.0.0.1,{os.environ.get('no_proxy', '')}")
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
# The suite's time is mostly compiling, which is quicker with less optimising.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1"
if "JAXWIR_TEST_CACHE" not in os.environ:  # workers and subprocesses inherit it
    os.environ["JAXWIR_TEST_CACHE"] = os.environ["XDG_CACHE_HOME"] = _own_cache = tempfile.mkdtemp(prefix="jaxwir-")
else:
    _own_cache = ""

import filelock
import jax
import numpy as np
import pytest
from support import SMALL_VGG, TINY_MEC, free_port, patterns, photos, start, tiny_config

import jaxwir

jaxwir.tune()
gc.set_threshold(100_000)  # as the command line does
if jax.default_backend() != "cpu":  # the tolerances are those of float32, not of TensorFloat-32
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    jax.config.update("jax_default_matmul_precision", "highest")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu_devices") and jax.default_backend() != "cpu":
        pytest.skip("needs simulated CPU devices")


def pytest_unconfigure():
    shutil.rmtree(_own_cache, ignore_errors=True)


@pytest.fixture
def plain(monkeypatch):
    """Networks without their forms compile faster. This is for tests of what surrounds a network."""
    monkeypatch.setenv("JAXWIR_BACKEND", "plain")


@pytest.fixture(scope="session")
def shared():
    """A folder with `data.npz` and the finished tiny run `run`. Tests must not change it."""
    folder = Path(os.environ["JAXWIR_TEST_CACHE"], "shared")
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "run" / "report.html").exists():
            folder.mkdir(exist_ok=True)
            np.savez(folder / "data.npz", **patterns())
            jaxwir.run(tiny_config({"data.source": str(folder / "data.npz")}), folder / "run")
    return folder


@pytest.fixture(scope="session")
def lone(shared):
    """The tiny run with a small VGG, from one process: what studies and several hosts are held against."""
    with filelock.FileLock(f"{shared}-lone.lock"):
        return jaxwir.run(tiny_config(SMALL_VGG), shared.with_name("lone"), data=shared / "data.npz")


@pytest.fixture(scope="session")
def storage():
    from gcp_storage_emulator.server import create_server

    with create_server("127.0.0.1", port := free_port(), in_memory=True, default_bucket="bucket"):
        os.environ["STORAGE_EMULATOR_HOST"] = f"http://127.0.0.1:{port}"
        yield "gs://bucket"


@pytest.fixture
def bucket(storage):
    """An empty folder in a bucket on loopback."""
    return f"{storage}/{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def drone():
    """The finished run of the uav system's quick preset. Tests must not change it."""
    folder = Path(os.environ["JAXWIR_TEST_CACHE"], "drone")
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "report.html").exists():
            # This run is long enough to repay XLA's best code, and four devices would mostly wait for one another.
            flags = {"XLA_FLAGS": "--xla_cpu_parallel_codegen_split_count=1"}
            assert not start("--config=uav", f"--workdir={folder}", devices=1, variables=flags).wait()
    return folder


@pytest.fixture
def workdir(shared, tmp_path):
    """A copy of the tiny run, which is thereby also a run that has moved."""
    return Path(shutil.copytree(shared / "run", tmp_path / "moved"))


@pytest.fixture(scope="session")
def edge(shared):
    """A folder with the tiny mec run `run`, 100 `photos`, and their `index`. Tests must not change it."""
    folder = Path(os.environ["JAXWIR_TEST_CACHE"], "edge")
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "index" / "skipped.txt").exists():
            jaxwir.run(jaxwir.load_config("mec", TINY_MEC), folder / "run", data=shared / "data.npz")
            photos(folder / "photos")
            jaxwir.update_index(folder / "photos", folder / "index", run=folder / "run")
    return folder
