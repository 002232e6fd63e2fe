# Every target does its own set-up. mk/suites.mk has the table of the heavy suites.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Pinned for development only.
TORCH := torch==2.13.0
# PyPI's torch for Linux is a CUDA build of several GB, so try the CPU builds first.
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu

# Heavy suites install without compiling, and must not compile again in every process.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test lint format demo clean
# Three workers keep two cores busy, since many tests wait for another process.
test: $(VENV)/.dev
	$(BIN)/pytest -q -n 3 --dist worksteal $(addprefix --ignore=,$(processes.tests))

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

demo: $(VENV)/.demo
	$(BIN)/stepwire demo

clean:
	rm -rf .venv .venv-* build dist clients/*/build clients/js/node_modules

# $(call install_torch,VENV): a local wheel, else the CPU index, else PyPI.
define install_torch
$(1)/bin/pip install -q --no-index --no-deps $(TORCH) 2>/dev/null \
	|| $(1)/bin/pip install -q --no-deps --index-url $(TORCH_INDEX) $(TORCH) || true
$(1)/bin/pip install -q $(TORCH)
endef

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(call install_torch,$(VENV))
	touch $@

$(VENV)/.demo: $(VENV)/.torch pyproject.toml
	$(BIN)/pip install -q -e ".[sb3,plot]"
	touch $@

$(VENV)/.dev: $(VENV)/.torch pyproject.toml
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

include $(wildcard mk/*.mk)
