# What a new user does: install from a wheel and from git, run the README and the whole demo.
.PHONY: test-install
test-install: $(VENV)/.dev
	$(BIN)/pytest -q tests/heavy/test_install.py
SUITES += test-install
