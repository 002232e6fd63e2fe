# What suites need beyond their packages: other Pythons, other versions and the system's tools.
RELEASED_COMMIT := 71b76fc

# $(call layered_venv,DIR): an environment that sees $(VENV)'s packages under its own,
# so that a suite can add or override packages without installing torch again.
define layered_venv
$(BIN)/python -m venv $(1)
$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
	> "$$($(1)/bin/python -c 'import site; print(site.getsitepackages()[0])')/base.pth"
endef

# $(call conda_create,DIR,ARGUMENTS)
define conda_create
@command -v micromamba >/dev/null || { echo "This suite needs micromamba on the PATH."; exit 1; }
rm -rf $(1)
flock /tmp/stepwire-conda.lock micromamba create -q -y -p $(abspath $(1)) \
	--override-channels -c conda-forge $(2)
endef

# $(call find_python,VERSION): from the PATH or from pyenv, whose shim may be there and not run.
find_python = $(shell for python in python$(1) $${PYENV_ROOT:-$$HOME/.pyenv}/versions/$(1).*/bin/python; \
	do $$python -c 'import ensurepip' 2>/dev/null && echo $$python && break; done)

# $(call python_venv,DIR,VERSION): with that Python, which is conda-forge's if the machine has none.
python_venv = $(if $(call find_python,$(2)),$(call find_python,$(2)) -m venv --clear $(1),$(call conda_create,$(1),python=$(2) pip))

# $(call apt_install,PACKAGES): one at a time, since suites run side by side.
apt_install = flock /tmp/stepwire-apt.lock sh -c \
	'apt-get -qq update && apt-get -qq install -y --no-install-recommends $(1)'

PIP_INSTALL = $(@D)/bin/python -m pip install -q --no-compile
REQUIREMENTS = $$($(BIN)/python -c "from stepwire.launch._remote import own_requirements; \
	print(*own_requirements())")
LOWER_BOUNDS = $$(echo $(REQUIREMENTS) | tr '>' '=')

.PHONY: network-tools rlinf-env cleanrl-wheel wine-portable-tests
network-tools:
	@PATH="$$PATH:/usr/sbin:/sbin"; command -v ip >/dev/null || $(call apt_install,iproute2)

.venv-rlinf/.installed: examples/rlinf/requirements.txt
rlinf-env: .venv-rlinf/.installed network-tools
	@command -v patch >/dev/null || $(call apt_install,patch)

# The next two are fetched first, since their suites have no network.
cleanrl-wheel: $(VENV)/.dev
	$(BIN)/python -c "import runpy; runpy.run_path('examples/cleanrl/run.py')['fetch']()"

.venv-launch/.wheels: .venv-launch/.installed
	$(@D)/bin/python -c "from stepwire.launch._opensandbox import _requirements; \
		print(*_requirements([], pin=True), sep='\n')" > $(@D)/sandbox.txt
	$(@D)/bin/pip download -q -d $(@D)/wheels -r $(@D)/sandbox.txt
	touch $@

.venv-released/.installed: mk/environments.mk | $(VENV)/.dev
	rm -rf $(@D)
	$(call layered_venv,$(@D))
	git archive --prefix=release/ --output=$(@D)/release.tar $(RELEASED_COMMIT)
	tar -xf $(@D)/release.tar -C $(@D)
	$(PIP_INSTALL) --no-deps --ignore-installed $(@D)/release
	touch $@

.venv-oldest/.installed: mk/environments.mk pyproject.toml | $(VENV)/.dev
	$(call python_venv,$(@D),3.10)
	$(PIP_INSTALL) -e . $(LOWER_BOUNDS)
	touch $@

# These two are made as a suite's is. torch is too large to install twice, so SB3 2.3.2 runs on the
# main environment's Python. Gymnasium 1.0 has the new vector API, but no autoreset modes.
oldest-sb3.packages = --no-warn-conflicts $(LOWER_BOUNDS) stable-baselines3==2.3.2
oldest-1.0.alone := gymnasium==1.0.0

.venv-3.13/.installed: mk/environments.mk pyproject.toml
	$(call python_venv,$(@D),3.13)
	$(PIP_INSTALL) -e .
	touch $@

# conda-forge's is built against an old libc, and so lacks some of Linux's calls.
.venv-conda/.installed: mk/environments.mk pyproject.toml tests/portable-requirements.txt
	$(call conda_create,$(@D),python=3.14 pip)
	$(PIP_INSTALL) -e . -r tests/portable-requirements.txt
	touch $@

3.7.gym := gym==0.26.2 gymnasium==0.28.1
3.8.gym := gym==0.23.1 pygame==2.6.1
.venv-3.7/.installed .venv-3.8/.installed: .venv-%/.installed: mk/environments.mk \
		clients/python/requirements.txt
	$(call conda_create,$(@D),python=$* pip)
	$(PIP_INSTALL) -r clients/python/requirements.txt $($*.gym)
	touch $@

WINDOWS_PYTHON := tests/heavy/wine-python.sh
wine-portable-tests: .venv-wine/.installed
	$(WINDOWS_PYTHON) -m pytest -q @tests/portable.txt

.venv-wine/.python: export CONDA_OVERRIDE_WIN = 10
.venv-wine/.python:
	@command -v wine >/dev/null || $(call apt_install,wine wine64)
	$(call conda_create,$(@D)/python,--platform win-64 python=3.11 pip)
	touch $@

# This machine's pip installs the wheels. It judges their markers as Linux's, so colorama is named.
.venv-wine/.installed: mk/environments.mk pyproject.toml tests/portable-requirements.txt \
		.venv-wine/.python | $(VENV)/.dev
	$(BIN)/python -m pip install -q --no-compile --no-warn-conflicts --upgrade \
		--target $(@D)/python/Lib/site-packages \
		--platform win_amd64 --python-version 3.11 --only-binary=:all: colorama \
		-r tests/portable-requirements.txt $(REQUIREMENTS)
	echo '../../../../src' > $(@D)/python/Lib/site-packages/stepwire.pth
	cp -r $(VENV)/lib/*/site-packages/stepwire-*.dist-info $(@D)/python/Lib/site-packages
	$(WINDOWS_PYTHON) -c "import stepwire"
	touch $@
