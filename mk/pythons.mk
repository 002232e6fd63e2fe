# Newer Pythons than the main environment's: 3.13, and conda-forge's 3.14, which is built against
# an old libc and so lacks some of Linux's calls.
NEWER := .venv-3.13
CONDA := .venv-conda
SUITES += test-pythons

# From the PATH or from pyenv. If neither has it, conda-forge's is used.
NEWER_PYTHON ?= $(shell for python in python3.13 $${PYENV_ROOT:-$$HOME/.pyenv}/versions/3.13*/bin/python; \
	do $$python -c 'import ensurepip' 2>/dev/null && echo $$python && break; done)

.PHONY: test-pythons
test-pythons: $(VENV)/.dev $(NEWER)/.installed $(CONDA)/.installed
	$(BIN)/pytest -q tests/heavy/test_pythons.py
	@# What rests on Python's own workings, which change with its version.
	$(CONDA)/bin/python -m pytest -q tests/launch/test_module_state.py tests/launch/test_children.py \
		tests/launch/test_any_module.py tests/launch/test_set_up.py tests/launch/test_debugging.py
	$(CONDA)/bin/python -m pytest -q tests/server/test_security.py tests/server/test_platforms.py \
		-k "certificate or strict"

$(NEWER)/.installed: pyproject.toml mk/pythons.mk | $(VENV)/.dev
	$(if $(NEWER_PYTHON),$(NEWER_PYTHON) -m venv --clear --without-pip $(NEWER),$(call conda_create,$(NEWER),python=3.13))
	$(BIN)/python -m pip --python $(NEWER)/bin/python install -q --no-compile -e .
	touch $@

$(CONDA)/.installed: pyproject.toml tests/portable-requirements.txt mk/pythons.mk
	$(call conda_create,$(CONDA),python=3.14 pip)
	$(CONDA)/bin/python -m pip install -q --no-compile -e . -r tests/portable-requirements.txt
	touch $@
