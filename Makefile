# Every target sets up its own environment in .venv. PYTHON picks the interpreter, and ARGS adds flags.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint benchmark gpu-results

run: .venv/base
	$(BIN)/python -m jaxwir.main --config=configs/e2e.py $(ARGS)

test: .venv/test
	$(BIN)/python -m pytest -n 2 --dist=loadgroup $(ARGS)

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

.venv/cuda: .venv/base
	$(BIN)/python -m pip install --quiet --editable ".[peer,cuda]"
	touch $@

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# Compiling all of PyTorch to bytecode would take longer than the rest of the install.
.venv/test: .venv/base
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[test,peer,export,pilot,gcs]"
	touch $@
