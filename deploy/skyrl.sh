#!/usr/bin/env bash
# A SkyRL cluster for the model type `tinker`: Megatron trains adapters, and vLLM samples on the same GPUs.
# On each machine, from a checkout of SkyRL 0.5:
#   skyrl.sh serve MODEL STATE     on the first. STATE is a folder that all the machines share.
#   skyrl.sh join FIRST            on each of the others, where FIRST is that machine's address
# The API has no key, so it listens on loopback. Reach it with: ssh -N -L 8000:localhost:8000 FIRST
set -euo pipefail

nodes=${NODES:-1} gpus=${GPUS:-8} tensor=${TENSOR_PARALLEL:-4} experts=${EXPERT_PARALLEL:-1}
run=(uv run --extra tinker --extra megatron)

case "${1:-} $#" in
"join 2") exec "${run[@]}" ray start --address "$2:6379" --block ;;
"serve 3") ;;
*) echo "usage: skyrl.sh serve MODEL STATE | skyrl.sh join FIRST" >&2 && exit 2 ;;
esac

mkdir -p "$3"
state=$(cd "$3" && pwd)
# With merged adapters, the server could not also give the base model, for a judge or a reference.
config=$(
  cat <<JSON
{
  "trainer.placement.policy_num_nodes": $nodes,
  "trainer.placement.policy_num_gpus_per_node": $gpus,
  "trainer.policy.megatron_config.tensor_model_parallel_size": $tensor,
  "trainer.policy.megatron_config.expert_model_parallel_size": $experts,
  "trainer.policy.megatron_config.lora_config.merge_lora": false,
  "trainer.policy.model.lora.lora_sync_path": "$state/adapters",
  "generator.inference_engine.num_engines": $((nodes * gpus / tensor)),
  "generator.inference_engine.tensor_parallel_size": $tensor
}
JSON
)
"${run[@]}" ray status >/dev/null 2>&1 || "${run[@]}" ray start --head --port 6379
# The database lists the checkpoints, so a run resumes only if both are kept.
RAY_ADDRESS=auto exec "${run[@]}" -m skyrl.tinker.api --host 127.0.0.1 --port 8000 --backend megatron --base-model "$2" \
  --checkpoints-base "$state/checkpoints" --database-url "${DATABASE:-sqlite:///$PWD/tinker.db}" --backend-config "$config"
