# The lowest versions that pyproject.toml allows, against the newest.
OLDEST := .venv-oldest
OLDEST_SB3 := .venv-oldest-sb3
OLDEST_1_0 := .venv-oldest-1.0
SUITES += test-oldest

# Python 3.10 from the PATH or from pyenv. A pyenv shim may be on the PATH and still not run.
OLDEST_PYTHON ?= $(shell for python in python3.10 $${PYENV_ROOT:-$$HOME/.pyenv}/versions/3.10*/bin/python; \
	do $$python -c 'import ensurepip' 2>/dev/null && echo $$python && break; done)

.PHONY: test-oldest
test-oldest: $(OLDEST)/.installed $(OLDEST_SB3)/.installed $(OLDEST_1_0)/.installed
	@echo "The oldest stack without torch runs on $$($(OLDEST)/bin/python -V)."
	$(BIN)/pytest -q tests/heavy/test_oldest.py

# Each lower bound of the dependencies, as an exact version.
LOWEST = $$(sed -n '/^dependencies = \[/,/^]/s/.*"\(.*\)>=\(.*\)".*/\1==\2/p' pyproject.toml)

$(OLDEST)/.installed: pyproject.toml | $(VENV)/.dev
	$(if $(OLDEST_PYTHON),,@echo "No Python 3.10 was found, so it is NOT tested. Set OLDEST_PYTHON.")
	$(or $(OLDEST_PYTHON),$(BIN)/python) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/pip install -q --no-compile -e . $(LOWEST)
	touch $@

# torch is too large to install twice, so SB3 2.3.2 runs on the main environment's Python.
$(OLDEST_SB3)/.installed: pyproject.toml | $(VENV)/.dev
	$(call venv_with,$(OLDEST_SB3),--no-warn-conflicts $(LOWEST) \
		$(TORCH) stable-baselines3==2.3.2)

# Gymnasium 1.0 has the new vector API, but no autoreset modes.
$(OLDEST_1_0)/.installed: | $(VENV)/.dev
	$(call venv_with,$(OLDEST_1_0),--no-deps gymnasium==1.0.0)
