# The tutorial, and the manual's examples that need only the development environment.
SUITES += test-manual

.PHONY: test-manual
test-manual: $(VENV)/.dev
	$(BIN)/pytest -q tests/heavy/test_manual.py
