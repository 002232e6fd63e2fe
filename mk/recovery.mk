# Kills and checkpoints of envs that hide state or write files, against the in-process run.
RECOVERY := .venv-recovery
SUITES += test-recovery

.PHONY: test-recovery
test-recovery: $(RECOVERY)/.installed
	$(RECOVERY)/bin/python -m pytest -q --disable-warnings tests/heavy/test_recovery.py

# Minari's collector imports JAX and Pillow.
$(RECOVERY)/.installed: mk/recovery.mk $(VENV)/.dev
	$(call venv_with,$(RECOVERY),box2d==2.3.10 'minari[hdf5]==0.5.4' jax pillow)
