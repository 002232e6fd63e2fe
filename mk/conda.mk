# conda-forge's Python, which is built against an old libc and so lacks some of Linux's calls.
CONDA := .venv-conda
SUITES += test-conda

.PHONY: test-conda
test-conda: $(VENV)/.dev $(CONDA)/.installed
	$(BIN)/pytest -q tests/heavy/test_conda.py

$(CONDA)/.installed: pyproject.toml
	@command -v micromamba >/dev/null || { echo "This suite needs micromamba on the PATH."; exit 1; }
	rm -rf $(CONDA)
	micromamba create -q -y -p $(abspath $(CONDA)) --override-channels -c conda-forge python=3.12 pip
	$(CONDA)/bin/python -m pip install -q --no-compile -e .
	touch $@
