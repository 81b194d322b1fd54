# Every target sets up what it needs in $(VENV), using the torch of `python3` where there is one.
#   PYTHON=path   use this interpreter as it is, and install nothing
#   PINNED=1      install the pinned torch and Triton even where `python3` has its own
#   TRITON=3.9    run on that release of Triton, from a folder of its own in $(VENV)
#   ARGS=...      options for the command that `test`, `memcheck`, `bench`, `tune` or `validate` runs

VENV := .venv-make
TRITON :=

ifeq ($(PYTHON),)
override PYTHON := $(VENV)/bin/python
SETUP := python3 tools/environment.py $(if $(PINNED),--pinned) $(VENV) $(TRITON:%=triton-%)
ifneq ($(TRITON),)
override PYTHON := env PYTHONPATH="$(abspath $(VENV))/triton-$(TRITON)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)
endif
else ifneq ($(TRITON),)
$(error PYTHON installs nothing, so it can't go with TRITON. Put that Triton's folder on PYTHONPATH instead)
else
SETUP := @:
endif

PARALLEL = $$($(PYTHON) -c 'import xdist' 2>/dev/null && echo --numprocesses auto --maxprocesses 8 --dist worksteal)
# Without torch's caching allocator each tensor is an allocation of its own, so an access just past it is reported.
# From Triton 3.8, loading a kernel tries an attribute that the driver may refuse. A refusal that matters raises.
MEMCHECK = PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --report-api-errors no --error-exitcode 1
MEMCHECK_TESTS = tests/ops tests/backends/hopper tests/backends/test_portable.py tests/nn/test_experts.py

.PHONY: demo test memcheck lint bench tune validate
.NOTPARALLEL:

demo:
	$(SETUP) demo
	$(PYTHON) examples/demo.py

test:
	$(SETUP) test
	$(PYTHON) -m pytest $(PARALLEL) $(ARGS)

memcheck:
	$(SETUP) test
	$(MEMCHECK) $(PYTHON) -m pytest $(MEMCHECK_TESTS) -k "(odd_ or every_tile) and not cpu" $(ARGS)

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
	$(PYTHON) tools/validate.py $(PARALLEL) $(ARGS)
