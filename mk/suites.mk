# The heavy suites. `make test-NAME` runs one, and `make test-heavy` all that SUITES lists.
#
#   NAME.tests     pytest's arguments. A bare file name is one of tests/heavy.
#   NAME.packages  pip's arguments for .venv-NAME, which also sees the packages of .venv.
#                  A suite without any runs in .venv, or in the environment NAME.venv.
#   NAME.alone     packages that are installed there without their dependencies
#   NAME.needs     other targets: what it needs from the system, other Pythons, and builds
#   NAME.prefix    variables and a wrapper for the command
#
# A suite fails if it cannot get what it needs, and pytest lists each test that it skips, and why.
SUITES := rlinf checkpoints clients text launch manual recovery envs install trainers released \
	oldest simulators pythons conda old-python tianshou pettingzoo command network bench \
	evaluation processes

bench.tests          := test_benchmarks.py
bench.packages       := gym
bench.needs          := .venv-bench/.pufferlib

checkpoints.tests    := test_checkpoints.py test_resumed_projects.py

clients.tests        := test_clients*.py test_c_library*.py
clients.needs        := client-programs

command.tests        := test_command.py

# What rests on Python's own workings, which change with its version.
conda.tests          := $(addprefix tests/launch/test_,module_state.py children.py any_module.py \
	set_up.py debugging.py) \
	tests/server/test_security.py::test_a_client_may_trust_a_signed_certificate_or_its_ca \
	tests/server/test_security.py::test_a_certificate_for_another_name_is_refused \
	tests/server/test_platforms.py::test_a_ca_that_strict_checks_refuse_is_explained_and_both_fixes_work
conda.venv           := .venv-conda
conda.needs          := .venv-conda/.installed

envs.tests           := test_envs.py test_dm_env.py
envs.packages        := minigrid==3.3.0 highway-env==1.12.2 gymnasium-robotics==1.4.2 box2d==2.3.10 \
	dm-control==1.0.54 shimmy==2.1.0 rl-zoo3==2.9.2 torchrl==0.15.0
envs.prefix          := MUJOCO_GL=disable

# openpi-client asks for numpy 1, but works with numpy 2.
evaluation.tests     := test_evaluation.py
evaluation.packages  := box2d==2.3.10
evaluation.alone     := openpi-client==0.1.2

install.tests        := test_install.py

# Ray is compiled: its agents must start within a fixed time, even on a busy machine.
launch.tests         := test_launchers.py --timeout 400
launch.packages      := --compile ray opensandbox
launch.needs         := network-tools .venv-launch/.wheels
launch.prefix        := ISOLATED_TIMEOUT=1500 tests/heavy/isolated.sh

manual.tests         := test_manual.py

network.tests        := test_network.py test_hosts.py -k "not soak"
network.needs        := network-tools

old-python.tests     := test_old_python.py
old-python.needs     := .venv-3.7/.installed .venv-3.8/.installed

oldest.tests         := test_oldest.py
oldest.needs         := $(addsuffix /.installed,.venv-oldest .venv-oldest-sb3 .venv-oldest-1.0)

pettingzoo.tests     := test_pettingzoo.py
pettingzoo.packages  := pettingzoo==1.28.0 mpe2==1.2.0 supersuit==3.11.0

# They need nothing more than `make test` does, but start too many processes for its time limit.
processes.tests      := tests/hosts tests/cli/test_audit.py tests/cli/test_check.py \
	tests/faults/test_hidden_state.py \
	$(addprefix tests/launch/test_,any_module.py module_state.py own_types.py start_methods.py)

pythons.tests        := test_pythons.py
pythons.needs        := .venv-3.13/.installed .venv-conda/.installed

# Minari's collector imports JAX and Pillow.
recovery.tests       := test_recovery.py test_minari.py test_audit.py
recovery.packages    := box2d==2.3.10 'minari[hdf5]==0.5.4' jax pillow

released.tests       := test_released.py
released.needs       := .venv-released/.installed

# RLinf's own requirements name a CUDA build of torch, so ours list what PPO with an MLP imports.
rlinf.tests          := test_rlinf.py test_rlinf_vision.py
rlinf.packages       := -r examples/rlinf/requirements.txt
rlinf.alone          := rlinf==0.3.0
rlinf.needs          := rlinf-env cleanrl-wheel
rlinf.prefix         := ISOLATED_TIMEOUT=2400 tests/heavy/isolated.sh

# They take 1.4 GB.
simulators.tests     := test_simulators.py
simulators.packages  := mani-skill==3.0.1 sapien==3.0.3 envpool==1.2.5

# It downloads a model of 270 MB from Hugging Face.
text.tests           := test_text_*.py
text.packages        := trl==1.20.0 grpo-in-sandbox==1.0.0
text.prefix          := HF_HUB_DISABLE_TELEMETRY=1 LITELLM_LOCAL_MODEL_COST_MAP=True

tianshou.tests       := test_tianshou.py
tianshou.packages    := tianshou==2.1.0 pettingzoo==1.28.0 websocket-client

trainers.tests       := test_trainers.py
trainers.alone       := rl-template==0.1.27

# It takes 2 GB of disk, so it is not among the SUITES.
wine.tests           := test_wine.py
wine.needs           := wine-portable-tests

has_own = $($(1).packages)$($(1).alone)
venv_of = $(if $(call has_own,$(1)),.venv-$(1),$(or $($(1).venv),$(VENV)))
TARGETS := $(addprefix test-,$(SUITES) wine)

.PHONY: test-heavy list-suites $(TARGETS)
test-heavy: $(addprefix test-,$(SUITES))

# As JSON, for the matrix of the GitHub workflow.
list-suites:
	@echo '$(foreach name,$(SUITES),"$(name)")' | sed 's/ /, /g; s/.*/[&]/'

.SECONDEXPANSION:
$(TARGETS): test-%: $(VENV)/.dev $$(if $$(call has_own,$$*),.venv-$$*/.installed) $$($$*.needs)
	$($*.prefix) $(call venv_of,$*)/bin/python -m pytest -q -ra --disable-warnings \
		$(patsubst test_%,tests/heavy/test_%,$($*.tests))

.venv-%/.installed: mk/suites.mk mk/environments.mk pyproject.toml | $(VENV)/.dev
	$(call layered_venv,$(@D))
	$(if $($*.alone),$(@D)/bin/pip install -q --no-compile --no-deps $($*.alone))
	$(if $($*.packages),$(@D)/bin/pip install -q --no-compile $(TORCH) $($*.packages))
	touch $@
