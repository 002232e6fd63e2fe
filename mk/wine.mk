# Python for Windows, under Wine. It takes 2 GB of disk, so it is not among the SUITES.
WINE := .venv-wine
WINDOWS_PYTHON := tests/heavy/wine-python.sh

.PHONY: test-wine
test-wine: $(VENV)/.dev $(WINE)/.installed
	$(BIN)/pytest -q tests/heavy/test_wine.py
	$(WINDOWS_PYTHON) -m pytest -q @tests/portable.txt

$(WINE)/.python:
	@command -v wine >/dev/null || $(call apt_install,wine wine64)
	$(call conda_create,$(WINE)/python,--platform win-64 python=3.11 pip)
	touch $@

$(WINE)/.python: export CONDA_OVERRIDE_WIN = 10

# This machine's pip installs the wheels. It judges their markers as Linux's, so colorama is named.
$(WINE)/.installed: pyproject.toml tests/portable-requirements.txt $(WINE)/.python | $(VENV)/.dev
	$(BIN)/python -m pip install -q --no-compile --no-warn-conflicts --upgrade \
		--target $(WINE)/python/Lib/site-packages \
		--platform win_amd64 --python-version 3.11 --only-binary=:all: colorama \
		-r tests/portable-requirements.txt \
		$$($(BIN)/python -c "from stepwire.launch._remote import DEPENDENCIES; print(*DEPENDENCIES)")
	echo '../../../../src' > $(WINE)/python/Lib/site-packages/stepwire.pth
	$(WINDOWS_PYTHON) -c "import stepwire"
	touch $@
