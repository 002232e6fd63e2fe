# The last release, taken from git history, against today's code.
RELEASED := .venv-released
RELEASED_COMMIT := 71b76fc
SUITES += test-released

.PHONY: test-released
test-released: $(RELEASED)/.installed
	$(BIN)/pytest -q tests/heavy/test_released.py

$(RELEASED)/.installed: mk/released.mk | $(VENV)/.dev
	rm -rf $(RELEASED)
	$(call layered_venv,$(RELEASED))
	git archive --prefix=release/ --output=$(RELEASED)/release.tar $(RELEASED_COMMIT)
	tar -xf $(RELEASED)/release.tar -C $(RELEASED)
	$(RELEASED)/bin/pip install -q --no-compile --no-deps --ignore-installed $(RELEASED)/release
	touch $@
