PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OUT ?= runs

.PHONY: demo test test-openmpi lint docs bench bench-record bench-page test-gpu bench-gpu

demo: $(VENV)/.demo
	$(BIN)/syncnorm launch -n 2 examples/train.py

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

# The multi-rank tests on a system's Open MPI, such as Debian's openmpi-bin.
OPENMPI_TESTS ?= tests/ranks tests/comm/test_failing_jobs.py tests/comm/test_healthy_jobs.py tests/cli/test_launch.py
test-openmpi: $(VENV)/.dev
	MPI4PY_LIBMPI=libmpi.so.40 OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 \
	SYNCNORM_TEST_MPIEXEC="mpirun.openmpi --oversubscribe" \
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal $(OPENMPI_TESTS) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.dev
	$(BIN)/syncnorm bench

# The manual's CPU results. `make bench-record SUITES=compiled` adds those that wait for torch.compile.
SUITES ?= layers memory activations step bandwidth lrn scaling startup binary
bench-record: $(VENV)/.dev
	$(BIN)/syncnorm bench $(SUITES) --full --device cpu --out docs/results/cpu

bench-page: $(VENV)/.dev
	$(BIN)/syncnorm bench-report docs/results --page docs/benchmarks.md

# The GPU targets install nothing: they use PYTHON's own environment, and work offline.
test-gpu:
	$(PYTHON) -m tests.cuda.run_on_gpu $(OUT)/test-gpu

# Suites that the time limit cuts can follow in a second run, as in `make bench-gpu ARGS=compiled`.
bench-gpu:
	PYTHONPATH=$(CURDIR) $(PYTHON) -m syncnorm bench --full --device cuda --time-limit 400 --out $(OUT)/bench-gpu $(ARGS)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[mpich,examples]"
	touch $@

# Ultralytics asks for an OpenCV that needs a display's libraries. The dev extra has what its models need.
$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[mpich,examples,bench,docs,dev]"
	$(BIN)/python -m pip install --quiet --no-deps ultralytics
	touch $@ $(VENV)/.demo

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
