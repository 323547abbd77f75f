PYTHON ?= python3
VENV ?= .venv
GPU_JSON ?= gpu.json
BIN := $(VENV)/bin

.PHONY: demo quick test test-long test-mutations test-versions lint bench gpu docs

demo: $(VENV)/.core
	$(BIN)/python examples/demo.py

quick: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/pytest -q -n 2 tests/test_rewrite.py tests/test_contract.py tests/test_choosing.py \
		tests/policy/test_files.py $(addprefix tests/passes/test_,rules.py dtypes.py cost_model.py)

test: lint
	$(BIN)/pytest -n auto --maxprocesses 4

test-long: $(VENV)/.dev
	$(BIN)/pytest -n 2 -m long

test-mutations: $(VENV)/.dev
	$(BIN)/python tests/mutations.py

test-versions:
	$(PYTHON) tests/versions.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/models.py

# With the host's own torch, from this checkout. It installs nothing, so it needs no network.
# For example: make gpu STAGES="tests library:generate" GPU_JSON=/tmp/gpu.json
gpu:
	$(PYTHON) benchmarks/gpu_suite.py --json $(GPU_JSON) $(STAGES)

docs: $(VENV)/.core
	$(BIN)/python docs/generate_ops.py > docs/ops.md
	$(BIN)/python docs/generate_api.py > docs/api.md

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# NumPy is not needed, but torch warns on import without it.
$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable . numpy
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[test,lint]'
	touch $@
