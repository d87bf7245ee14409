# Every target installs what it needs into .venv, with the Python of .python-version. ARGS adds flags.
BIN := .venv/bin
UV := .uv/bin/uv
INSTALL := $(UV) pip install --quiet --python=.venv --editable
# uv compiles nothing to bytecode, so Python must keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint benchmark gpu-results

run: .venv/base
	$(BIN)/python -m jaxwir.main --config=configs/e2e.py $(ARGS)

test: .venv/test
	$(BIN)/python -m pytest -n 3 --dist=loadgroup $(ARGS)

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/shellcheck launch/*.sh launch/*.sbatch
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/test
	$(BIN)/python benchmarks/run.py $(ARGS)

gpu-results: .venv/cuda
	$(BIN)/python benchmarks/gpu_results.py $(ARGS)

# Any python3 will do. It starts outside this folder, where pyenv would insist on .python-version.
$(UV):
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv

# uv finds that Python on this machine, or downloads it.
.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear .venv

.venv/base: .venv/pyvenv.cfg pyproject.toml | $(UV)
	$(INSTALL) .
	touch $@

# On a CPU, PyTorch does without Triton, which is 1 GB. It cannot be imported without its CUDA libraries.
.venv/test: .venv/pyvenv.cfg pyproject.toml | $(UV)
	echo triton | $(INSTALL) ".[test,peer,export,pilot,gcs]" --excludes=-
	touch $@

.venv/cuda: .venv/pyvenv.cfg pyproject.toml | $(UV)
	$(INSTALL) ".[peer,cuda]"
	touch $@
