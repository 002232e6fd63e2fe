# The launchers on a two-node Ray cluster, and against a stand-in for OpenSandbox's server.
LAUNCH := .venv-launch
SUITES += test-launch

.PHONY: test-launch
test-launch: $(LAUNCH)/.installed network-tools
	ISOLATED_TIMEOUT=1500 tests/heavy/isolated.sh \
		$(LAUNCH)/bin/python -m pytest -q --timeout 400 tests/heavy/test_launchers.py
	$(BIN)/pytest -q tests/heavy/test_command.py

# The tests have no network, so the wheels that a bare sandbox installs are fetched here.
# Ray is compiled: its agents must start within a fixed time, even on a busy machine.
$(LAUNCH)/.installed: $(VENV)/.dev
	$(call layered_venv,$(LAUNCH))
	$(LAUNCH)/bin/pip install -q ray opensandbox
	$(LAUNCH)/bin/python -c "from stepwire.launch._opensandbox import _requirements; \
		print(*_requirements([], pin=True), sep='\n')" > $(LAUNCH)/sandbox.txt
	$(LAUNCH)/bin/pip download -q -d $(LAUNCH)/wheels -r $(LAUNCH)/sandbox.txt
	touch $@
