# Tianshou's collectors, and the benchmark that has its asynchronous vector env as a contender.
TIANSHOU := .venv-tianshou
SUITES += test-tianshou

.PHONY: test-tianshou bench-pool
test-tianshou: $(TIANSHOU)/.installed
	$(TIANSHOU)/bin/python -m pytest -q --disable-warnings tests/heavy/test_tianshou.py

bench-pool: $(TIANSHOU)/.installed
	$(TIANSHOU)/bin/python -m benchmarks.pool $(ARGS)

$(TIANSHOU)/.installed: | $(VENV)/.dev
	$(call venv_with,$(TIANSHOU),$(TORCH) tianshou==2.1.0 pettingzoo==1.28.0 websocket-client)
