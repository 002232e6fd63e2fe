# Every target does its own set-up. Suites with heavy dependencies are in mk/.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Pinned for development only.
TORCH := torch==2.13.0
# PyPI's torch for Linux is a CUDA build of several GB, so try the CPU builds first.
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu

# Heavy suites install without compiling, and must not compile again in every process.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-heavy lint format demo clean network-tools
# Three workers keep two cores busy, since many tests wait for another process.
test: $(VENV)/.dev
	$(BIN)/pytest -q -n 3 --dist worksteal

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

# $(call layered_venv,DIR): an environment that sees $(VENV)'s packages under its own,
# so that a heavy suite can add or override packages without installing torch again.
define layered_venv
$(BIN)/python -m venv $(1)
$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
	> "$$($(1)/bin/python -c 'import site; print(site.getsitepackages()[0])')/base.pth"
endef

# $(call venv_with,DIR,PIP_ARGUMENTS): the recipe of such an environment's DIR/.installed.
define venv_with
$(call layered_venv,$(1))
$(1)/bin/pip install -q --no-compile $(2)
touch $(1)/.installed
endef

# $(call conda_create,DIR,ARGUMENTS)
define conda_create
@command -v micromamba >/dev/null || { echo "This suite needs micromamba on the PATH."; exit 1; }
rm -rf $(1)
micromamba create -q -y -p $(abspath $(1)) --override-channels -c conda-forge $(2)
endef

# $(call apt_install,PACKAGES): one at a time, since suites run side by side.
apt_install = flock /tmp/stepwire-apt.lock sh -c \
	'apt-get -qq update && apt-get -qq install -y --no-install-recommends $(1)'

network-tools:
	@PATH="$$PATH:/usr/sbin:/sbin"; command -v ip >/dev/null || $(call apt_install,iproute2)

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

# Each file adds its target to SUITES.
include $(wildcard mk/*.mk)

test-heavy: $(SUITES)
