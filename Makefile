PYTHON ?= python3
BIN := .venv/bin
# `make test` runs these tests with bounds-checked kernels, and `make test-slow` with the normal ones.
CHECKED := tests/pipeline/test_invariants.py tests/pipeline/test_limits.py tests/formats/test_damage.py \
	tests/reranking/test_requests.py tests/reranking/test_placements.py
# These tests are I/O-bound (brokers and subprocesses), so they run in parallel with the others.
WAITING := tests/cli tests/kafka tests/local tests/producers tests/web

.PHONY: demo test test-waiting test-computing test-checked test-slow kernels lint

demo: .venv/installed
	$(BIN)/ripieno demo

test: lint
	$(MAKE) --jobs=3 test-waiting test-computing test-checked

test-waiting: kernels
	$(BIN)/pytest $(WAITING)

test-computing: kernels
	nice $(BIN)/pytest $(addprefix --ignore=,$(WAITING) $(CHECKED))

test-checked: .venv/installed
	NUMBA_BOUNDSCHECK=1 nice $(BIN)/pytest $(CHECKED)

# Fills the kernel cache, so that parallel jobs do not each compile.
kernels: .venv/installed
	$(BIN)/python -c 'import ripieno; ripieno.Recommender()'

test-slow: .venv/installed
	$(BIN)/pytest $(CHECKED)
	$(BIN)/pytest -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[dev]'
	touch $@
