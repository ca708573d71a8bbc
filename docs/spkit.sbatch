#!/usr/bin/env bash
# From an environment that has spkit on every node:
#   sbatch docs/spkit.sbatch attention -p device npu -p world_size 8,16
# The arguments go to `spkit report`. Add the lines by which your site asks for a partition and for cards.
#SBATCH --job-name=spkit
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=01:00:00
set -euo pipefail

export RANKS_PER_NODE=${RANKS_PER_NODE:-8}
export SPKIT_KEY_FILE=${SPKIT_KEY_FILE:-$HOME/.spkit-key}  # on every node; see cluster.md
# This script runs on the first node. Slurm's name for it need not resolve, but its NodeAddr does.
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
HEAD=${HEAD:-$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')}
HEAD=${HEAD:-$first}
export HEAD STORE_PORT=$((20000 + SLURM_JOB_ID % 5000 * 2))
export SPKIT_ADDRESS=$HEAD:$((STORE_PORT + 1))

# In single quotes, since each node has its own SLURM_NODEID. Without --export=ALL, the step would inherit
# sbatch's --export list, and miss the variables above.
srun --export=ALL --kill-on-bad-exit=0 bash -c 'exec torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$RANKS_PER_NODE" \
    --node-rank "$SLURM_NODEID" --master-addr "$HEAD" --master-port "$STORE_PORT" --max-restarts 3 -m spkit worker' &

spkit report --out "${OUT_DIR:-runs/slurm-$SLURM_JOB_ID}" "$@"  # give the same OUT_DIR to resume
wait $!
