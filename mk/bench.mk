# docs/performance.md has the method. Run these on a machine that is doing nothing else.
PUFFERLIB := pufferlib-3.0.0
BENCHMARKS := $(addprefix bench-,bytecodes waiting start real scale compression history host evaluation)

.PHONY: bench bench-pool bench-agents $(BENCHMARKS)
bench: .venv-bench/.pufferlib
	.venv-bench/bin/python -m benchmarks.steps $(ARGS)
	$(MAKE) bench-bytecodes bench-waiting bench-start bench-pool bench-agents bench-host bench-evaluation ARGS=

$(BENCHMARKS): bench-%: .venv-bench/.pufferlib
	.venv-bench/bin/python -m benchmarks.$* $(ARGS)

# Tianshou's and SuperSuit's vector envs are contenders in these.
bench-pool: .venv-tianshou/.installed
	.venv-tianshou/bin/python -m benchmarks.pool $(ARGS)

bench-agents: .venv-pettingzoo/.installed
	.venv-pettingzoo/bin/python -m benchmarks.agents $(ARGS)

# PufferLib's build downloads a game engine, but its vector env needs only its Python files and gym.
# So pip only finds the source package. Without it, the benchmark leaves PufferLib out, and says so.
.venv-bench/.pufferlib: .venv-bench/.installed
	-$(BIN)/pip index versions -vv pufferlib | grep -o '[a-z]*://[^ ]*/$(PUFFERLIB).tar.gz' \
		| tail -1 | xargs curl -fsSL | tar -xz -C $(@D)
	echo '$(abspath $(@D))/$(PUFFERLIB)' \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/pufferlib.pth"
	touch $@
