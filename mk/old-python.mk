# The one-file client on Python 3.7 and 3.8, and the old gym under today's client.
OLD_37 := .venv-3.7
OLD_38 := .venv-3.8
SUITES += test-old-python

.PHONY: test-old-python
test-old-python: $(VENV)/.dev $(OLD_37)/.installed $(OLD_38)/.installed
	$(BIN)/pytest -q tests/heavy/test_old_python.py

# $(call old_python,DIR,VERSION,PACKAGES)
define old_python
$(call conda_create,$(1),python=$(2) pip)
$(1)/bin/python -m pip install -q --no-compile -r clients/python/requirements.txt $(3)
touch $(1)/.installed
endef

$(OLD_37)/.installed: clients/python/requirements.txt mk/old-python.mk
	$(call old_python,$(OLD_37),3.7,gym==0.26.2 gymnasium==0.28.1)

$(OLD_38)/.installed: clients/python/requirements.txt mk/old-python.mk
	$(call old_python,$(OLD_38),3.8,gym==0.23.1 pygame==2.6.1)
