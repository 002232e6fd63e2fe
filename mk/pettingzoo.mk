# PettingZoo's own envs and tests, and the benchmark that has SuperSuit as a contender.
PETTINGZOO := .venv-pettingzoo
SUITES += test-pettingzoo

.PHONY: test-pettingzoo bench-agents
test-pettingzoo: $(PETTINGZOO)/.installed
	$(PETTINGZOO)/bin/python -m pytest -q --disable-warnings tests/heavy/test_pettingzoo.py

bench-agents: $(PETTINGZOO)/.installed
	$(PETTINGZOO)/bin/python -m benchmarks.agents $(ARGS)

$(PETTINGZOO)/.installed: | $(VENV)/.dev
	$(call venv_with,$(PETTINGZOO),pettingzoo==1.28.0 mpe2==1.2.0 supersuit==3.11.0)
