# The long forms of the fault tests. `make soak` takes about half an hour; each part runs alone.
FUZZ_SECONDS ?= 600
fuzz.packages := atheris

.PHONY: soak soak-cuts soak-kills soak-flat soak-network soak-fuzz
soak: soak-cuts soak-kills soak-flat soak-network soak-fuzz

soak-cuts soak-kills soak-flat: soak-%: $(VENV)/.dev
	$(BIN)/pytest -q -s tests/heavy/test_soak.py -k $*

soak-network: $(VENV)/.dev network-tools
	$(BIN)/pytest -q -s tests/heavy/test_network.py tests/heavy/test_hosts.py -k "soak or heals"

soak-fuzz: soak-fuzz-native soak-fuzz-plugrl soak-fuzz-host

# An input that crashes or hangs is saved in .venv-fuzz.
soak-fuzz-native soak-fuzz-plugrl soak-fuzz-host: soak-fuzz-%: .venv-fuzz/.installed
	.venv-fuzz/bin/python -m tests.heavy.fuzz $* -max_total_time=$(FUZZ_SECONDS) -artifact_prefix=.venv-fuzz/
