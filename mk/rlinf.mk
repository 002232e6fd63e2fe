# RLinf's own workers, on a CPU. `make test-rlinf` takes minutes.
RLINF := .venv-rlinf
SUITES += test-rlinf

.PHONY: test-rlinf rlinf-env
test-rlinf: rlinf-env
	@# CleanRL's wheel is fetched first, since there is no network inside.
	$(BIN)/python -c "import runpy; runpy.run_path('examples/cleanrl/run.py')['fetch']()"
	ISOLATED_TIMEOUT=2400 tests/heavy/isolated.sh $(RLINF)/bin/python -m pytest -q \
		tests/heavy/test_rlinf.py tests/heavy/test_rlinf_vision.py

rlinf-env: $(RLINF)/.installed network-tools
	@command -v patch >/dev/null || $(call apt_install,patch)

# RLinf's own requirements name a CUDA build of torch, so only what PPO with an MLP imports is listed.
$(RLINF)/.installed: examples/rlinf/requirements.txt | $(VENV)/.dev
	$(call layered_venv,$(RLINF))
	$(RLINF)/bin/pip install -q --no-compile --no-deps rlinf==0.3.0
	$(RLINF)/bin/pip install -q --no-compile $(TORCH) -r $<
	touch $@
