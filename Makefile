PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The release of each version of torch that is tested. `make test` uses 2.13.
TORCH_2.11 := 2.11.0
TORCH_2.12 := 2.12.1
TORCH_2.13 := 2.13.0
TORCH_2.14 := 2.14.1
TORCH_VERSION ?= $(TORCH_2.13)
ON_CUDA := VENV=.venv-cuda TORCH_VERSION=$(TORCH_2.14) TORCH_BUILD=cuda
# The lowest transformers, accelerate and trl that the extras allow, as exact versions.
LOWEST := $(shell sed -n '/^trl = /{s/.*\[\|[]",]//g; s/>=/==/g; p}' pyproject.toml)

.PHONY: demo quick test test-all test-cuda test-lowest lint golden bench bench-host zoo
.PHONY: gpu-check gpu-kit on-stand-in cuda-torch cuda-ready

demo: $(VENV)/ready
	$(BIN)/python examples/demo.py

QUICK := tests/passes tests/test_project.py tests/api/test_fully_shard.py \
	tests/parity/test_random_scripts.py tests/runtime/test_phases.py tests/runtime/test_units.py \
	tests/runtime/test_simulator.py
PYTEST := pytest -q -n 2 --dist worksteal

quick: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pytest -q -m "not installed" $(QUICK)

test: lint
	$(BIN)/$(PYTEST)

test-all: $(VENV)/ready
	FSDPC_SWEEPS=all $(BIN)/$(PYTEST) $(ARGS)

test-torch-%:
	@test -n "$(TORCH_$*)" || { echo "torch $* is not tested. Give 2.11, 2.12, 2.13 or 2.14."; exit 2; }
	$(MAKE) test-all VENV=.venv-torch-$* TORCH_VERSION=$(TORCH_$*)

test-lowest:
	$(MAKE) test-all VENV=.venv-lowest PINS="$(LOWEST)"

test-cuda:
	$(MAKE) on-stand-in $(ON_CUDA) RUN="-m $(PYTEST) tests/cuda"

on-stand-in: $(VENV)/ready
	$(BIN)/python -m tests.support.cuda $(RUN) $(ARGS)

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

golden: $(VENV)/ready
	$(BIN)/python -m tests.support.golden

bench: $(VENV)/ready
	$(BIN)/python -m benchmarks.race $(or $(ARGS),--targets)

bench-host:
	$(MAKE) on-stand-in $(ON_CUDA) RUN="-m benchmarks.host_time"

gpu-check: $(VENV)/ready
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

gpu-kit:
	PYTHON=$(PYTHON) scripts/pack-gpu-kit results/gpu-kit.tar

zoo: $(VENV)/ready
	$(BIN)/torchrun --nproc-per-node 2 -m benchmarks.zoo $(ARGS)

cuda-torch cuda-ready: cuda-%:
	$(MAKE) .venv-cuda/$* $(ON_CUDA)

$(VENV)/torch: scripts/install-torch
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	scripts/install-torch $(BIN)/python $(TORCH_VERSION) $(TORCH_BUILD)
	touch $@

$(VENV)/ready: pyproject.toml $(VENV)/torch
	$(BIN)/python -m pip install --quiet --editable '.[dev]' $(PINS)
	touch $@
