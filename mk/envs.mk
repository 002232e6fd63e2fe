# Third-party envs, rl_zoo3 and TorchRL, each under Local against the in-process run.
ENVS := .venv-envs
SUITES += test-envs

.PHONY: test-envs
test-envs: $(ENVS)/.installed
	MUJOCO_GL=disable $(ENVS)/bin/python -m pytest -q --disable-warnings tests/heavy/test_envs.py \
		tests/heavy/test_dm_env.py

$(ENVS)/.installed: $(VENV)/.dev
	$(call venv_with,$(ENVS),$(TORCH) minigrid==3.3.0 highway-env==1.12.2 \
		gymnasium-robotics==1.4.2 box2d==2.3.10 dm-control==1.0.54 shimmy==2.1.0 \
		rl-zoo3==2.9.2 torchrl==0.15.0)
