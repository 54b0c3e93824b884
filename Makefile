PYTHON ?= python3
PIP = -m pip install --quiet
# The tests start hundreds of interpreters. With bytecode kept, the side environments need compile only what they import.
unexport PYTHONDONTWRITEBYTECODE
# A side environment holds only what differs from the main one, and finds the rest there.
SITE = -c "import site; print(site.getsitepackages()[0])"
BORROW = $(PYTHON) -m venv $(@D) && .venv/bin/python $(SITE) > $$($(@D)/bin/python $(SITE))/main.pth
# An editable install copies the start-up hook, so a change to it needs another install.
PACKAGE = pyproject.toml $(wildcard startup/*.*)
OLDEST_TESTS = tests/test_api.py tests/integrations/test_grpo.py tests/integrations/test_trainers.py tests/export
# The sampler reads the interpreter's own frames and bytecode, so its tests run on these too.
PYTHONS = 3.10 3.14
OLD_TRL = 0.17 0.24
FRONT_ENDS = llamafactory swift
PYTEST = .venv/bin/pytest
# Four workers at most, since many tests start processes of their own.
PARALLEL = --numprocesses auto --maxprocesses 4

.PHONY: demo test test-all test-front-ends test-gpu accuracy recordings snapshots lint bench dashboards environments servers smoke

demo: .venv/demo
	.venv/bin/otel-train demo $(ARGS)

test: .venv/dev
	$(PYTEST) -m "not slow" $(PARALLEL) --dist worksteal $(ARGS)

test-all: test environments
	$(PYTEST) -m "slow and not on_demand" $(PARALLEL) --dist loadfile --no-loadscope-reorder $(ARGS)
	.venv-oldest/bin/python -m pytest -m "not slow" $(PARALLEL) --dist worksteal $(OLDEST_TESTS)
	for version in $(PYTHONS); do .venv-$$version/bin/python -m pytest tests/monitor || exit; done

test-front-ends: $(FRONT_ENDS:%=.venv-front-%/ready) .venv-front-axolotl/on-cpu .venv-front-torchtune/on-cpu
	$(PYTEST) tests/end_to_end/test_front_ends.py $(PARALLEL) $(ARGS)

# All that needs a card. One is enough.
test-gpu: .venv/dev
	.venv/bin/python -c "import sys, torch; sys.exit(not torch.cuda.is_available() and 'torch finds no CUDA device.')"
	$(PYTEST) -m gpu $(ARGS)
	$(PYTEST) benchmarks/accuracy -m gpu --quiet --disable-warnings --tb=line $(ARGS)
	.venv/bin/python -m benchmarks device

# These two take real time, and want a machine that is doing nothing else.
accuracy: .venv/dev
	$(PYTEST) benchmarks/accuracy --quiet --disable-warnings --tb=line -o timeout=900 $(ARGS)

recordings: environments
	.venv/bin/python -m tests.recorded $(ARGS)

snapshots: .venv/dev
	$(PYTEST) tests/recorded/test_snapshots.py --quiet --snapshot-update

lint: .venv/dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: .venv/dev
	.venv/bin/python -m benchmarks $(ARGS)

dashboards: .venv/dev
	.venv/bin/python dashboards/generate.py

environments: .venv/dev .venv-engines/ready .venv-stacks/ready .venv-oldest/ready .venv-trackers/ready \
	$(PYTHONS:%=.venv-%/sampler) $(OLD_TRL:%=.venv-trl-%/overlay) $(FRONT_ENDS:%=.venv-front-%/ready)

# Real servers for the tests. Prometheus and Chromium come from the system's packages.
servers: .servers/bin/jaeger-all-in-one

# Needs Docker.
smoke: .venv/demo
	.venv/bin/python deploy/smoke.py

.servers/bin/jaeger-all-in-one:
	micromamba create --yes --quiet --prefix $(CURDIR)/.servers --channel conda-forge \
		jaeger-all-in-one=1.31 otel-tui=0.7 docker-compose=5

.venv/demo: $(PACKAGE) constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python $(PIP) --constraint constraints.txt --editable ".[torch,trl]"
	touch $@

.venv/dev: .venv/demo
	.venv/bin/python $(PIP) --constraint constraints.txt --editable ".[torch,trl,dev]"
	touch $@

.venv-oldest/ready: $(PACKAGE) tests/constraints-oldest.txt .venv/dev
	$(BORROW)
	.venv-oldest/bin/python $(PIP) --no-warn-conflicts --requirement tests/constraints-oldest.txt --editable .
	touch $@

.venv-%/sampler: $(PACKAGE)
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-$* --channel conda-forge pip python=$*
	.venv-$*/bin/python $(PIP) --editable . pytest pytest-timeout
	touch $@

.venv-trl-%/overlay: tests/stacks/trl-%.txt .venv/dev
	.venv/bin/python $(PIP) --no-compile --no-deps --upgrade --target $(@D) --requirement $<
	touch $@

.venv-engines/ready: $(PACKAGE) tests/engines/requirements.txt $(wildcard tests/engines/cpu_kernels/*.*) .venv/dev
	$(BORROW)
	DS_ACCELERATOR=cpu .venv-engines/bin/python $(PIP) --no-deps \
		--requirement tests/engines/requirements.txt ./tests/engines/cpu_kernels --editable .
	touch $@

.venv-stacks/ready: tests/stacks/requirements.txt .venv/dev
	$(BORROW)
	.venv-stacks/bin/python $(PIP) --constraint constraints.txt --requirement tests/stacks/requirements.txt --editable .
	.venv-stacks/bin/python $(PIP) --no-deps verl==0.9.1
	touch $@

# Trainers import these whenever they are installed, so they are kept from all the other tests.
.venv-trackers/ready: $(PACKAGE) tests/stacks/trackers.txt .venv/dev
	$(BORROW)
	$(@D)/bin/python $(PIP) --constraint constraints.txt --requirement tests/stacks/trackers.txt --editable .
	touch $@

# The packages in a `.bare.txt` come without their dependencies, most of which are for GPUs, audio or a web page.
.venv-front-%/ready: $(PACKAGE) tests/front_ends/%.txt tests/front_ends/%.bare.txt .venv/dev
	$(BORROW)
	$(@D)/bin/python $(PIP) --no-warn-conflicts --requirement tests/front_ends/$*.txt
	$(@D)/bin/python $(PIP) --no-deps --requirement tests/front_ends/$*.bare.txt --editable .
	touch $@

.PRECIOUS: .venv-front-%/ready

# These two are changed to do without Triton, and without a torchvision that was built for this torch.
.venv-front-axolotl/on-cpu: .venv-front-axolotl/ready
	echo "from trl.trainer.utils import entropy_from_logits, selective_log_softmax" \
		> $$($(@D)/bin/python $(SITE))/axolotl/monkeypatch/trainer/utils.py
	touch $@

.venv-front-torchtune/on-cpu: .venv-front-torchtune/ready
	cd $$($(@D)/bin/python $(SITE))/torchvision && truncate --size 0 _meta_registrations.py _autograd_registrations.py
	touch $@
