# TRL's GRPOTrainer and grpo-in-sandbox's Agent. It downloads a model of 270 MB from Hugging Face.
TEXT := .venv-text
SUITES += test-text

.PHONY: test-text
test-text: $(TEXT)/.installed
	HF_HUB_DISABLE_TELEMETRY=1 LITELLM_LOCAL_MODEL_COST_MAP=True \
		$(TEXT)/bin/python -m pytest -q --disable-warnings tests/heavy/test_text_*.py

$(TEXT)/.installed: $(VENV)/.dev
	$(call venv_with,$(TEXT),$(TORCH) trl==1.20.0 grpo-in-sandbox==1.0.0)
