PYTHON ?= python3
BIN := .venv/bin
# A file stays on one process, since its tests share a cluster or a run. Three keep two cores busy.
PYTEST := $(BIN)/python -m pytest -n 3 --dist loadfile --no-loadscope-reorder
export HF_HUB_DISABLE_TELEMETRY := 1
# Or each process that a test starts compiles its modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test packages quick lint benchmark pack gpu gpu-test gpu-benchmark

demo: .venv/.base
	$(BIN)/python examples/demo.py

test: .venv/.dev packages
	$(PYTEST) --durations=15 $(ARGS)

# As root on Debian, this installs Slurm and the other programs that some tests run.
packages:
	$(PYTHON) tests/support/needs.py

quick: .venv/.dev
	$(PYTEST) -m 'not slow and not gpu and not thorough'

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

# Where there is a network, this gathers what the three targets below need.
pack: .venv/.dev
	$(BIN)/python -m tools.pack $(ARGS)

# These install nothing, and run on the node's own Python and torch. See docs/gpu.md.
gpu: gpu-test gpu-benchmark

gpu-test:
	$(PYTHON) -m tools.bare_node test $(ARGS)

gpu-benchmark:
	$(PYTHON) -m tools.bare_node benchmark $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[dev]'
	touch $@ .venv/.base
