#!/usr/bin/env bash
# `torchrun --no-python ARGS`, but SIGTERM goes straight to the ranks. Given it, torchrun would kill them after 30
# seconds, which is too short for a large model's checkpoint.
set -u

torchrun --no-python "$@" &
launcher=$!
trap 'pkill -TERM --parent "$launcher" || kill "$launcher"' TERM

# A signal ends a wait early.
while kill -0 "$launcher" 2>/dev/null; do
  wait "$launcher"
done
wait "$launcher"
