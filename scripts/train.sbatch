#!/bin/bash
# Train on SLURM for as long as it takes: shortly before each time limit, the run saves and the job is requeued.
# From the repository's root, with its environment activated:
#
#     sbatch scripts/train.sbatch --config configs/btcv.yaml
#     sbatch --nodes=2 --gpus-per-node=8 scripts/train.sbatch --config configs/btcv.yaml --set train.steps=50000
#
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

set -u

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
port=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))} # two jobs may share a node

# torchrun kills its workers this many seconds after passing a signal on. It must be less than the 180 above.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=150

# With "B:", SLURM signals this shell alone. srun passes the signal on to each node's torchrun, and that to the workers.
step=""
out_of_time=false
signalled=false
on_time_limit() {
    out_of_time=true
    signalled=true
    if [ -n "$step" ]; then
        kill -USR1 "$step"
    fi
}
trap on_time_limit USR1
# After scancel or preemption, SLURM sends the workers SIGTERM itself. The shell only has to outlast their saving.
trap 'signalled=true' TERM

# srun runs in the background, since a shell runs no trap while it has a command in the foreground.
# From SLURM 22.05 on, it doesn't inherit --cpus-per-task. And a node that has stopped must not kill the one that saves.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 \
    torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" \
    --nproc-per-node="$SLURM_GPUS_ON_NODE" \
    --rdzv-backend=c10d \
    --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="$first_node:$port" \
    --signals-to-handle=SIGTERM,SIGINT,SIGUSR1 \
    scripts/train.py --resume "$@" &
step=$!

# A signal ends `wait` at once, while the workers are still saving.
while true; do
    signalled=false
    wait "$step"
    status=$?
    if ! $signalled; then
        break
    fi
done

# torchrun turns the workers' status 75 into 1, so only the signal tells an interruption from a failure.
if $out_of_time && [ "$status" -ne 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
    exit 75
fi
exit "$status"
