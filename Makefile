# Every target installs what it needs into $(VENV). docs/development.md describes them.
PYTHON ?= python3
VENV ?= .venv
# pip takes a CPU build of this release wherever its settings offer one.
TORCH ?= torch==2.13.0
WORKERS ?= 3
# Seeded simulations repeat only if sets keep their order too.
export PYTHONHASHSEED ?= 0

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
DEMO_INSTALLED := $(VENV)/.demo-installed
# Where $(PYTHON) has a torch that sees a GPU, its folder. That torch is known to suit the driver, so it is used.
CUDA_TORCH = $(shell $(PYTHON) -c 'import torch; torch.cuda.is_available() and print(torch.__path__[0])' 2>/dev/null)

.PHONY: install demo demo-check test lint test-local test-kubelets bench crds docs

install: $(INSTALLED)

demo: $(DEMO_INSTALLED)
	@$(BIN)/python -m tests.demo

demo-check: $(DEMO_INSTALLED)
	@$(BIN)/python -m tests.demo check

# The kubelet tests build images and then mostly wait, so the rest runs beside them.
test: $(INSTALLED)
	$(MAKE) --jobs=2 --keep-going --no-print-directory test-kubelets lint test-local

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Tests against a cluster mostly wait, so more workers than cores still help.
test-local: $(INSTALLED)
	$(BIN)/pytest -m 'not kubelets' --numprocesses=$(WORKERS) --dist=loadfile --durations=10

test-kubelets: $(INSTALLED)
	$(BIN)/pytest -m kubelets --quiet --durations=10

bench: $(INSTALLED)
	@$(BIN)/python -m tests.bench $(ONLY)

crds: $(INSTALLED)
	$(BIN)/python -m gpuhealth_operator.api.generate

docs: crds
	$(BIN)/python -m tests.observability.dashboard
	$(BIN)/python -m tests.runbook

$(INSTALLED): $(DEMO_INSTALLED)
	$(BIN)/pip install --editable '.[agent,operator,dev]'
	touch $@

$(DEMO_INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	torch='$(CUDA_TORCH)'; if [ -z "$$torch" ]; then $(BIN)/pip install '$(TORCH)'; else \
	  dirname "$$torch" > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/cuda-torch.pth"; fi
	$(BIN)/pip install --editable '.[agent,operator,demo]'
	touch $@
