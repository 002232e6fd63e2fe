# Stable-Baselines3 runs that are killed and resumed, each against the in-process run.
SUITES += test-checkpoints

.PHONY: test-checkpoints
test-checkpoints: $(VENV)/.dev
	$(BIN)/pytest -q tests/heavy/test_checkpoints.py tests/heavy/test_resumed_projects.py
