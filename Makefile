# Every target sets up what it needs in $(VENV), using the torch of `python3` where there is one.
#   PYTHON=path   use this interpreter as it is, and install nothing
#   PINNED=1      install the pinned torch and Triton even where `python3` has its own
#   ARGS=...      options for the command that `test`, `bench` or `tune` runs

VENV := .venv-make

ifeq ($(PYTHON),)
override PYTHON := $(VENV)/bin/python
SETUP := python3 tools/environment.py $(if $(PINNED),--pinned) $(VENV)
else
SETUP := @:
endif

PARALLEL = $$($(PYTHON) -c 'import xdist' 2>/dev/null && echo --numprocesses auto --maxprocesses 8)

.PHONY: demo test lint bench tune validate
.NOTPARALLEL:

demo:
	$(SETUP) demo
	$(PYTHON) examples/demo.py

test:
	$(SETUP) test
	$(PYTHON) -m pytest $(PARALLEL) $(ARGS)

lint:
	$(SETUP) demo bench lint
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -c "import sys; sys.path.insert(0, 'tools'); import build; build.write_source_ops()"
	$(PYTHON) -m mypy

bench:
	$(SETUP) bench
	$(PYTHON) benchmarks/run.py $(ARGS)

tune:
	$(SETUP) bench
	$(PYTHON) tools/tune.py $(ARGS)

validate:
	$(SETUP) test bench
	$(PYTHON) -m pytest $(PARALLEL)
	mkdir -p build
	$(PYTHON) tools/tune.py --output build/tuning.json
	MXFP4_GEMM_TUNING=build/tuning.json $(PYTHON) benchmarks/run.py
