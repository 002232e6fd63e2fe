# Real ManiSkill and EnvPool, on a CPU. They take 1.4 GB.
SIMULATORS := .venv-simulators
SUITES += test-simulators

.PHONY: test-simulators
test-simulators: $(SIMULATORS)/.installed
	$(SIMULATORS)/bin/python -m pytest -q --disable-warnings tests/heavy/test_simulators.py

$(SIMULATORS)/.installed: mk/simulators.mk | $(VENV)/.dev
	$(call venv_with,$(SIMULATORS),$(TORCH) mani-skill==3.0.1 sapien==3.0.3 envpool==1.2.5)
