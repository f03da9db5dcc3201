# Every target does its own set-up. Python 3.11 to 3.14 is needed; Go too, for the parts that run
# nats-server or the nats CLI, and micromamba for the tests that run an S3 server.

PYTHON ?= python3
NATS_SERVER_VERSION := v2.15.3
NATS_CLI_VERSION := v0.5.1
SEAWEEDFS_VERSION := 4.18

BIN := .venv/bin
INSTALLED := .venv/installed
PYTEST := $(BIN)/pytest --numprocesses logical --maxprocesses 8 --dist worksteal
TOOLS := .tools/nats-server-$(NATS_SERVER_VERSION) .tools/nats-$(NATS_CLI_VERSION) .tools/modules
GO_INSTALL := GOBIN="$(CURDIR)/.tools/bin" go install
HAVE_GO := $(shell command -v go)
HAVE_MICROMAMBA := $(shell command -v micromamba)
S3_SERVER := $(if $(HAVE_MICROMAMBA),.tools/seaweedfs-$(SEAWEEDFS_VERSION))
HAVE_NODE := $(shell command -v npm)
NODE_PROJECT := tests/interop/js
NODE_MODULES := $(NODE_PROJECT)/node_modules/.installed
CHECK_PYTHON := compiling/supported_python.py
# Set if .venv has a Python that jetray does not support, or one that has gone. It is then replaced.
STALE_VENV := $(if $(wildcard .venv/pyvenv.cfg),$(shell $(BIN)/python $(CHECK_PYTHON) 2>/dev/null || echo stale-venv))

.PHONY: help install tools run test lint format docs sim fuzz faults bench measure scale soak loadtest test-cluster test-pools test-toolkit test-object-store test-existing-ray test-containers test-install lock clean stale-venv

help: ## List the targets. Most take ARGS="..."
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{printf "%-19s%s\n", $$1, $$2}'

install: $(INSTALLED) ## Build .venv with jetray and the locked dependencies, and compile what changed
	@$(BIN)/python -c 'from jetray.compiled import in_use; raise SystemExit(not in_use())' \
		|| $(BIN)/python setup.py --quiet build_ext --inplace

tools: $(TOOLS) $(S3_SERVER) ## Build the pinned nats-server and nats CLI into .tools/bin; with micromamba, add an S3 server

run: install ## Run three local nodes on ports 4222 to 4224, with jetray.yaml and their data in ./data
	exec $(BIN)/jetray up --nodes 3 --port 4222 --data data --config jetray.yaml $(ARGS)

test: install $(if $(HAVE_GO),tools) $(S3_SERVER) $(if $(HAVE_NODE),$(NODE_MODULES)) ## Run the tests; some skip without Go, Node or micromamba
	@# pytest exits with 5 if it selects no test, which one of the two passes may do.
	$(PYTEST) -m 'not interpreted' $(ARGS); compiled=$$?; \
	JETRAY_COMPILED=0 $(PYTEST) -m interpreted $(ARGS); \
	case $$compiled$$? in 00 | 05 | 50) ;; *) exit 1 ;; esac

lint: $(INSTALLED) ## Check style, types, the import contracts, and that mypyc accepts the hot modules
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compiling.translation
	$(if $(HAVE_GO),! gofmt -l loadtest tests | grep .)

format: $(INSTALLED) ## Format the code
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(if $(HAVE_GO),gofmt -w loadtest tests)

docs: $(INSTALLED) ## Regenerate docs/reference/configuration.md from the settings structs
	$(BIN)/python -m docs.generate_configuration

sim: install ## Run the simulator over many seeds
	$(BIN)/python -m tests.sim $(ARGS)

fuzz: .venv/fuzzer ## Fuzz the parsers, guided by coverage; needs Linux on x86-64
	$(BIN)/python -m tests.fuzz $(ARGS)

faults: install tools ## Hit five nodes on test hosts with seeded faults, and check the history; needs root
	$(BIN)/python -m tests.faults $(ARGS)

bench: install tools ## Measure jetray beside nats-server
	$(BIN)/python -m loadtest.bench $(ARGS)

measure: install tools ## Measure jetray at size; ARGS=--help lists the measurements
	$(BIN)/python -m loadtest.measure $(ARGS)

scale: install tools ## Measure large sizes, budgets and a busy machine, beside nats-server
	$(BIN)/python -m loadtest.scale $(ARGS)

soak: install ## Run 30 minutes of mixed load and churn, and fail if memory, open files or disk grow
	$(BIN)/python -m loadtest.scale.soak $(ARGS)

loadtest: install ## Run Locust briefly on three local nodes, and write loadtest-report.html
	$(BIN)/python -m loadtest $(ARGS)

test-cluster: install ## Run `ray up` on test hosts, under load and faults; needs root, sshd and rsync
	$(BIN)/python -m tests.deploy $(ARGS)

test-pools: install ## Take deployed worker pools through upgrades, mistakes and failures
	$(BIN)/pytest tests/workers/pools/deployed/second_day.py $(ARGS)

test-toolkit: install tools ## Kill Ray Data's tasks, and nats-server's leader under the client
	$(BIN)/pytest tests/data/tasks/on_ray.py $(ARGS)
	$(BIN)/pytest tests/client/nats_failover.py $(ARGS)

test-object-store: install tools ## Back up to an S3 server that stalls and dies, with the real timeouts; needs micromamba
	$(BIN)/pytest tests/backup/storage/object_store/long_faults.py $(ARGS)

test-existing-ray: install ## Deploy on a stock Ray cluster on test hosts, under load; needs root and sshd
	$(BIN)/python -m tests.existing_ray $(ARGS)

test-containers: install .tools/containers/ready ## Lint and run the files in deploy/ on test hosts; needs root, Go, micromamba and debootstrap
	$(BIN)/python -m tests.containers $(ARGS)

test-install: install tools ## Install from a wheel and a git URL, with a C compiler and without, and run each
	$(BIN)/python -m tests.install $(ARGS)

lock: $(BIN)/uv ## Pin what pyproject.toml asks for; ARGS=--upgrade takes the newest versions
	$(BIN)/uv pip compile pyproject.toml --all-extras --group dev --universal --python-version 3.11 \
		--custom-compile-command "make lock" --output-file requirements.lock --quiet $(ARGS)

clean: ## Remove everything that was built; ./data stays
	rm -rf .venv .tools build dist *.egg-info $(NODE_PROJECT)/node_modules
	find jetray actors gateway -name '*.so' -delete

$(BIN)/uv: $(STALE_VENV)
	@$(PYTHON) $(CHECK_PYTHON)
	$(PYTHON) -m venv $(if $(STALE_VENV),--clear) .venv
	$(BIN)/pip install --quiet --constraint requirements.lock uv

$(INSTALLED): pyproject.toml requirements.lock setup.py $(STALE_VENV) | $(BIN)/uv
	JETRAY_COMPILED=0 $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
		--requirements requirements.lock --build-constraints requirements.lock \
		--editable . --reinstall-package jetray
	$(BIN)/python -m compileall -q jetray jetray/actors/ jetray/gateway/
	touch $@

.venv/fuzzer: $(INSTALLED)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --only-binary :all: --group fuzz
	touch $@

.tools/nats-server-$(NATS_SERVER_VERSION):
	$(GO_INSTALL) github.com/nats-io/nats-server/v2@$(NATS_SERVER_VERSION)
	touch $@

.tools/nats-$(NATS_CLI_VERSION):
	$(GO_INSTALL) github.com/nats-io/natscli/nats@$(NATS_CLI_VERSION)
	touch $@

.tools/seaweedfs-$(SEAWEEDFS_VERSION):
	rm -rf .tools/seaweedfs
	micromamba create --quiet --yes --prefix "$(CURDIR)/.tools/seaweedfs" \
		--override-channels --channel conda-forge seaweedfs=$(SEAWEEDFS_VERSION)
	touch $@

# The Go clients' libraries and NATS's JSON schemas, so that the tests need no network.
.tools/modules: $(wildcard tests/*/go.mod tests/*/*/go.mod loadtest/*/go.mod)
	for module in $(dir $^); do go -C $$module mod download || exit; done
	mkdir -p .tools && touch $@

$(NODE_MODULES): $(NODE_PROJECT)/package-lock.json
	rm -f $@
	npm --prefix $(NODE_PROJECT) ci --silent --no-audit
	touch $@

-include tests/containers/tools.mk
