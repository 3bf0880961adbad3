#!/usr/bin/env bash
# Trains on one node or many. Run it on every node, with the same overrides:
#
#   NNODES=4 MASTER_ADDR=node0 ./launch/torchrun.sh experiment=... run.dir=/shared/run
#
# With `bench` as the first argument, it runs `gptoss bench`.
#
#   NNODES            nodes in the job (1)
#   NPROC_PER_NODE    ranks on each node (gpu: one for each GPU)
#   MASTER_ADDR       the first node (127.0.0.1), and MASTER_PORT (29500)
#   NODE_RANK         set it for static rendezvous; unset, the nodes meet through c10d
#   NODE_ADDR         this node's address, if its name does not resolve on the others
#   MAX_RESTARTS      restarts after a worker or a node is lost (0)
#   JOIN_SECONDS      how long the nodes wait for one that is missing (600)
#   SAVE_SECONDS      time to finish a step and save after a signal (600; torch 2.11 always allows 30)
#   PYTHON            the interpreter (the checkout's .venv, or else python3)
set -euo pipefail
python=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.venv/bin/python
[[ -x $python ]] || python=python3
address=${MASTER_ADDR:-127.0.0.1}
port=${MASTER_PORT:-29500}
export JOIN_SECONDS=${JOIN_SECONDS:-600}
if [[ ${NNODES:-1} != 1 && -z ${MASTER_ADDR:-} ]]; then
  echo "error: NNODES=$NNODES needs MASTER_ADDR, the name of the first node." >&2
  exit 1
fi
# torchrun counts the GPUs before any rank starts, and where torch can use none it gives a traceback with no cause.
[[ -n ${NPROC_PER_NODE:-} ]] || "${PYTHON:-$python}" - << 'END'
import signal

signal.signal(signal.SIGINT, signal.SIG_DFL)
from gptoss_train.errors import UserError
from gptoss_train.distributed.mesh import choose_device

advice = "On a CPU, say how many ranks to start, as in NPROC_PER_NODE=2."
try:
    if choose_device("auto").type == "cpu":
        raise UserError("this machine shows no GPU.")
except UserError as error:
    raise SystemExit(f"error: {error} {advice}") from None
END

if [[ -n ${NODE_RANK:-} ]]; then
  rendezvous=(--node-rank "$NODE_RANK" --master-addr "$address" --master-port "$port" --rdzv-conf "timeout=$JOIN_SECONDS")
elif [[ ${NNODES:-1} == 1 && -z ${MASTER_PORT:-} ]]; then
  rendezvous=(--standalone --local-addr 127.0.0.1) # any free port, so that jobs can share a node
else
  rendezvous=(--rdzv-backend c10d --rdzv-endpoint "$address:$port" --rdzv-id "${SLURM_JOB_ID:-gptoss}")
  settings=join_timeout=$JOIN_SECONDS
  if [[ -n ${NODE_ADDRESSES:-} ]]; then # from slurm.sh
    read -ra addresses <<< "$NODE_ADDRESSES"
    NODE_ADDR=${addresses[${SLURM_NODEID:-0}]}
    settings+=,is_host=$((${SLURM_NODEID:-0} == 0))
  fi
  [[ $address != 127.0.0.1 ]] || NODE_ADDR=${NODE_ADDR:-$address}
  rendezvous+=(--rdzv-conf "$settings" ${NODE_ADDR:+--local-addr "$NODE_ADDR"})
fi

[[ ${1:-} == bench ]] || set -- train "$@"
# As a variable, because torch 2.11 would refuse the flag.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${SAVE_SECONDS:-600}
# Unless it is listed, SIGUSR1 kills torchrun and orphans the workers.
exec "${PYTHON:-$python}" -m gptoss_train.cli.torchrun "${rendezvous[@]}" \
  --nnodes "${NNODES:-1}" --nproc-per-node "${NPROC_PER_NODE:-gpu}" --max-restarts "${MAX_RESTARTS:-0}" \
  --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
  -m gptoss_train "$@"
