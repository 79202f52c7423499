# Each target sets up what it needs in .venv. Only Python 3.11 or later has to be there.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# The tests start hundreds of processes. Only what they import is compiled, and only once.
unexport PYTHONDONTWRITEBYTECODE

# The tests wait for half of their time, so it takes four processes to fill two cores.
PYTEST := $(BIN)/pytest -q --dist loadfile --no-loadscope-reorder
WORKERS ?= 4
# These start an engine of their own, and so can run beside those that share one.
OWN_ENGINE := tests/plugin/test_real_vllm.py tests/engines/test_real_llamacpp.py

.PHONY: demo check real-vllm test test-slow test-simulations test-scaled-out test-browser
.PHONY: test-services test-faults test-plugin test-real test-real-shared test-real-own

demo: $(READY)
	$(BIN)/slackwater demo $(if $(BACKEND),--backend $(BACKEND))

test: $(READY)
	$(PYTEST) -n $(WORKERS)

test-slow: $(READY)
	$(PYTEST) -n $(WORKERS) -m 'slow and not (real_vllm or scaled_out or simulation)'

test-scaled-out: $(READY)
	$(PYTEST) -n $(WORKERS) -m 'scaled_out and not (browser or faults)'

test-browser: $(READY)
	$(PYTEST) -n 2 -m browser

# The three above at once, so that they share their servers and none leaves a core idle at its end.
test-services: $(READY)
	$(PYTEST) -n $(WORKERS) -m '(slow or scaled_out or browser) and not (faults or real_vllm or simulation)'

test-simulations: $(READY)
	$(BIN)/pytest -q --timeout 3600 -m simulation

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

test-real: test-real-shared test-real-own

test-real-shared: $(READY)
	PYTHON=$(PYTHON) scripts/with-real-vllm $(BIN)/pytest -q -m real_vllm $(OWN_ENGINE:%=--ignore %)

test-real-own: $(READY)
	PYTHON=$(PYTHON) $(BIN)/pytest -q $(OWN_ENGINE) -m real_vllm

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
