#!/bin/sh
# Serves MODEL from SkyRL's JAX backend on the CPU, with its database and checkpoints in FOLDER.
#   serve_skyrl.sh MODEL FOLDER --host HOST --port PORT
set -eu
VIRTUAL_ENV=$(cd "$(dirname "$0")/../../.venv/skyrl" && pwd)
export VIRTUAL_ENV PATH="$VIRTUAL_ENV/bin:$PATH" JAX_PLATFORMS=cpu
# Each new shape is compiled, which takes far longer than a tiny model's work.
export JAX_COMPILATION_CACHE_DIR="$VIRTUAL_ENV/compiled" JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0
model=$1
mkdir -p "$2"
cd "$2"
shift 2
# The server starts its engine with its parent's command line, which must be `uv run`.
exec uv run --no-project -m skyrl.tinker.api --backend jax --base-model "$model" \
  --database-url "sqlite:///$PWD/tinker.db" --checkpoints-base "$PWD/checkpoints" \
  --backend-config '{"max_lora_adapters": 4, "max_lora_rank": 8, "train_micro_batch_size": 1, "sample_max_num_sequences": 16}' "$@"
