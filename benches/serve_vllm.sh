#!/bin/sh
# `vllm serve` on the CPU, from the environment that install_vllm.sh made, at the best settings found.
export VLLM_TARGET_DEVICE=cpu VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export VLLM_CPU_KVCACHE_SPACE="${VLLM_CPU_KVCACHE_SPACE:-1}" VLLM_CPU_OMP_THREADS_BIND="0-$(($(nproc) - 1))"
exec "$(dirname "$0")/../.venv/vllm/bin/vllm" serve "$@" --enforce-eager --max-model-len 2048 --block-size 32 \
  --enable-prefix-caching --enable-prompt-tokens-details
