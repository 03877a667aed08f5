PYTHON ?= python3
BIN := .venv/bin
# A file stays on one process, since its tests share a cluster or a run.
# Three processes keep two cores busy.
PYTEST := $(BIN)/python -m pytest -n 3 --dist loadfile --no-loadscope-reorder
export HF_HUB_DISABLE_TELEMETRY := 1
# With this variable set, each process that a test starts would compile its modules again.
unexport PYTHONDONTWRITEBYTECODE

# `make quick` runs these tests, but for their slow cases. Keep it under a minute on two cores.
QUICK_ARITHMETIC := \
	tests/quant/test_numbers.py \
	tests/quant/test_gptq.py \
	tests/quant/test_w4.py \
	tests/quant/test_fp4.py \
	tests/quant/test_block_fp8.py
QUICK_PLANS := \
	tests/pipeline/test_options.py \
	tests/quant/test_scheme_names.py \
	tests/quant/test_keep_float.py::test_patterns_go_by_the_models_own_names \
	tests/quant/test_mixes.py::test_a_later_pattern_wins_and_takes_its_fused_group \
	tests/quant/test_mixes.py::test_each_layer_gets_the_codes_of_its_own_recipe
QUICK_INPUTS := \
	tests/cli/test_cli.py \
	tests/cli/test_help.py \
	tests/data/test_data_files.py \
	tests/data/test_data_rows.py \
	tests/data/test_data_tokens.py
QUICK_STRUCTURE := \
	tests/integration/test_layers.py \
	tests/integration/test_docs.py
QUICK_TARGETS := \
	tests/writers/test_hf.py::test_four_bits_are_labelled_and_run \
	'tests/writers/test_modelopt.py::test_our_folder_verifies_and_scores_from_its_files_as_its_run_does[llama-fp8]' \
	tests/writers/test_tensorrt_llm.py::test_ranks_compute_what_eval_simulates \
	tests/writers/test_meta.py::test_reading_back_gives_the_result \
	tests/writers/test_npz.py::test_contents_lists_every_array \
	tests/writers/test_mediapipe.py::test_contents_lists_both_bundles \
	tests/writers/test_ryzen_ai.py::test_amds_next_command_is_printed

.PHONY: demo test packages quick lint benchmark pack gpu gpu-test gpu-benchmark

demo: .venv/.base
	$(BIN)/python examples/demo.py

test: .venv/.dev packages
	$(PYTEST) --durations=15 $(ARGS)

# As root on Debian, this installs Slurm and the other programs that some tests run.
packages:
	$(PYTHON) tests/support/needs.py

quick: .venv/.dev
	$(PYTEST) -m 'not slow and not gpu' $(QUICK_ARITHMETIC) $(QUICK_PLANS) $(QUICK_INPUTS) \
		$(QUICK_STRUCTURE) $(QUICK_TARGETS)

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
