# Each target sets up what it needs in .venv. Only Python 3.11 or later has to be there.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# The tests start hundreds of processes. Only what they import is compiled, and only once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow check real-vllm test-plugin test-real test-scaled-out test-browser test-faults

demo: $(READY)
	$(BIN)/slackwater demo $(if $(BACKEND),--backend $(BACKEND))

test: $(READY)
	$(BIN)/pytest -q -n 3 --dist loadfile

test-slow: $(READY)
	$(BIN)/pytest -q -n 3 --dist loadfile -m 'slow and not (real_vllm or scaled_out)'

test-scaled-out: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadfile -m 'scaled_out and not (browser or faults)'

test-browser: $(READY)
	$(BIN)/pytest -q -m browser

test-faults: $(READY)
	$(BIN)/pytest -q -n 2 -m faults

check: $(READY)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

real-vllm:
	PYTHON=$(PYTHON) scripts/real-vllm serve chat

test-plugin:
	PYTHON=$(PYTHON) scripts/test-plugin

test-real: $(READY)
	PYTHON=$(PYTHON) scripts/with-real-vllm $(BIN)/pytest -q -m real_vllm

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
