# CleanRL and rl-template, as they are released.
TRAINERS := .venv-trainers
SUITES += test-trainers

.PHONY: test-trainers
test-trainers: $(TRAINERS)/.installed
	$(TRAINERS)/bin/python -m pytest -q tests/heavy/test_trainers.py

$(TRAINERS)/.installed: | $(VENV)/.dev
	$(call venv_with,$(TRAINERS),--no-deps rl-template==0.1.27)
