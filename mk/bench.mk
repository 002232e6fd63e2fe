# docs/performance.md has the method. Run these on a machine that is doing nothing else.
BENCH := .venv-bench
PUFFERLIB := pufferlib-3.0.0
RUN_BENCH := PYTHONPATH=$(BENCH)/$(PUFFERLIB) $(BENCH)/bin/python -m benchmarks

.PHONY: bench bench-start bench-breakdown bench-real bench-scale bench-compression bench-history test-bench
bench: $(BENCH)/.installed
	$(RUN_BENCH).steps $(ARGS)
	$(MAKE) bench-start bench-pool bench-agents ARGS=

bench-start bench-breakdown bench-real bench-scale bench-compression bench-history: bench-%: $(BENCH)/.installed
	$(RUN_BENCH).$* $(ARGS)

# Shows that every contender still runs. It judges no time.
test-bench: $(BENCH)/.installed
	$(RUN_BENCH).steps --rounds 1 --turn 0.01 --envs 84x84x4 CartPole --only '\([012]\)' --chart $(BENCH)/chart.png
	$(RUN_BENCH).start --rounds 1 --envs 2 --only Vector
	$(RUN_BENCH).history --steps 6400
SUITES += test-bench

# PufferLib's build downloads a game engine, but its vector env needs only its Python files and gym.
# So pip only finds the source package. Without it, the benchmark leaves PufferLib out.
$(BENCH)/.installed: | $(VENV)/.dev
	$(call layered_venv,$(BENCH))
	-$(BENCH)/bin/pip install -q --no-compile gym
	-$(BIN)/pip index versions -vv pufferlib | grep -o '[a-z]*://[^ ]*/$(PUFFERLIB).tar.gz' \
		| tail -1 | xargs curl -fsSL | tar -xz -C $(BENCH)
	touch $@
