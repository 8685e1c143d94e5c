PYTHON ?= python3
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
LIBTORCH ?= $(CURDIR)/.venv/libtorch
# The tests that read public benchmarks are ignored unless RUBRIUM_TEST_DATA names their folder.
test_public_data = $(if $(RUBRIUM_TEST_DATA),cargo test --release --locked --workspace $(1) --test end_to_end -- --ignored public_data)

.PHONY: build wheel small-wheel demo test test-small-wheel test-models test-servers test-without-torch lint bench browser

build: .venv/libtorch.installed
	cargo build --release --locked

# The wheel's binary can't find libtorch alone, so the checkout's is put back afterwards.
wheel: .venv/libtorch.installed
	LIBTORCH="$(LIBTORCH)" $(BIN)/pip wheel --verbose --no-deps --wheel-dir dist .
	cargo build --release --locked

# It has no use for libtorch, and so installs beside any torch or none.
small-wheel:
	$(PYTHON) -m venv .venv
	RUBRIUM_NO_TORCH=1 $(BIN)/pip wheel --verbose --no-deps --wheel-dir dist/small .

demo: build
	target/release/rubrium run demo $(ARGS)

# The tests use the release profile too, so that libtorch's bindings are compiled only once.
# They run side by side, where OpenMP's threads would spin against each other.
test: lint browser
	OMP_WAIT_POLICY=PASSIVE cargo test --release --locked --workspace --no-fail-fast
	$(call test_public_data)

# Real TRL, with the small wheel and another torch than ours: 6 GB to install.
test-small-wheel: .venv/test.installed .venv/other.installed small-wheel
	.venv/other/bin/pip install --quiet --force-reinstall dist/small/*.whl
	cargo test --release --locked --workspace --test end_to_end -- --ignored --show-output the_small_wheel

# Real weights of three families against transformers, and two steps of each self-play scheme: 12 GB to fetch, and 14 GB of memory.
test-models: .venv/test.installed
	cargo test --release --locked --workspace --lib -- --ignored --test-threads 1 --show-output real_models
	cargo test --release --locked --workspace --test end_to_end -- --ignored --show-output real_models

# Judges behind a real vLLM, training on a real SkyRL, and environments behind a real OpenEnv: 13 GB to install.
test-servers: .venv/test.installed .venv/vllm.installed .venv/skyrl.installed .venv/openenv.installed
	cargo test --release --locked --workspace --test end_to_end -- --ignored --test-threads 1 --show-output real_servers

# Needs no .venv, only python3. It leaves the binary without libtorch in target/release, until the next `make build`.
test-without-torch:
	cargo test --release --locked --workspace --no-default-features --no-fail-fast
	$(call test_public_data,--no-default-features)

# The report is tested in a real browser. CHROMIUM may name one that is not on the PATH.
browser:
	@test -n "$$CHROMIUM" || command -v chromium >/dev/null || { $(SUDO) apt-get update -qq && $(SUDO) apt-get install -qqy --no-install-recommends chromium; }

lint: .venv/test.installed
	cargo fmt --all --check
	rustfmt --check --edition 2024 examples/rust/build.rs examples/rust/src/main.rs
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	cargo clippy --release --locked --workspace --all-targets -- -D warnings
	cargo clippy --release --locked --workspace --all-targets --no-default-features -- -D warnings

bench: build .venv/test.installed
	$(BIN)/python benches/compare.py $(ARGS)

# .cargo/config.toml points the build at the link that this makes.
.venv/libtorch.installed: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	ln -sfn "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/torch" .venv/libtorch
	touch $@

.venv/test.installed: requirements-test.txt .venv/libtorch.installed
	$(BIN)/pip install --quiet -r requirements.txt -r requirements-test.txt
	touch $@

.venv/vllm.installed: benches/install_vllm.sh
	rm -rf .venv/vllm
	benches/install_vllm.sh .venv/vllm
	touch $@

# SkyRL needs Python 3.12, which uv finds, in pyenv too, or else fetches.
.venv/skyrl.installed: .venv/libtorch.installed
	$(BIN)/pip install --quiet uv
	PYENV_VERSION=3.12 $(BIN)/uv venv --quiet --clear --python 3.12 .venv/skyrl
	$(BIN)/uv pip install --quiet --no-cache --python .venv/skyrl uv 'skyrl[tinker,jax]==0.5.0' jax==0.12.2 flax==0.12.13
	touch $@

.venv/other.installed:
	$(PYTHON) -m venv .venv/other
	.venv/other/bin/pip install --quiet 'torch>=2.14' trl==1.21.0
	touch $@

# Apart from the rest, since it needs an older MCP.
.venv/openenv.installed:
	$(PYTHON) -m venv .venv/openenv
	.venv/openenv/bin/pip install --quiet openenv==0.10.0
	touch $@
