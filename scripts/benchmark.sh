#!/usr/bin/env bash
# Runs every comparison that needs no GPU. It takes about three hours on two cores.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/set_up.sh
export VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1
for name in vision towers first_token decode shadow short_job crowd no_reference size reports buckets sampler \
  "live sound cost attention parts"{," --compiled"} "live sound parts --model distilgpt2 --logits" \
  verdicts{," --held-out",.rope,.pass_time} whole_model{," --compiled inductor",.cost,.memory} \
  public_bugs{," --sound 100"}; do
  echo "## $name"
  # shellcheck disable=SC2086
  .venv/bin/python -m scripts.benchmarks.$name
done
echo "## gaudi_towers"
scripts/gaudi_bed.sh python -m scripts.benchmarks.gaudi_towers
