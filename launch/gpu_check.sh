#!/usr/bin/env bash
# Runs everything that needs a GPU, most important first, and saves each result as it comes.
#
#   launch/gpu_check.sh [--rehearse] [FOLDER]
#
# --rehearse runs the same parts on two simulated GPUs, with the benchmarks at tiny sizes. FOLDER defaults to
# benchmarks/results/gpu. It needs pytest, and transformers, peft and gguf for the comparisons, but neither wandb nor
# datasets.
#
#   PARTS      only these parts, as in "moe loss"
#   MINUTES    the limit for all parts together (none)
#   PATIENCE   a factor on every limit (1). Each part's own limit is there to end a hang.
#   PYTHON     the interpreter (the checkout's .venv, or else python3)
set -uo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
rehearse=false
[[ ${1:-} == --rehearse ]] && rehearse=true && shift
mkdir -p "${1:-$root/benchmarks/results/gpu}" && out=$(cd "${1:-$root/benchmarks/results/gpu}" && pwd) && cd "$root" || exit
python=${PYTHON:-$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)}
patience=${PATIENCE:-1}
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
# The parts are separate processes, and flash-attn-4 keeps its kernels on disk only if asked.
export FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED=1

pytest=(-m pytest -v -rs --tb=short -p no:cacheprovider)
simulate=()
sizes=()
# The shipped experiment on every GPU of this node. On too few for it, bench.fit takes as many layers as they hold.
bench=(experiment=gpt_oss_20b_8xh100 bench.fit=true bench.steps=2 bench.micro_batches=2 "out='$out/bench_20b.json'")
one_rank=(--micro-batches 2 experiment=gpt_oss_20b_8xh100)
if $rehearse; then
  simulate=("$python" -m tests.simulated_gpu 2)
  "${simulate[@]}" true || exit
  sizes=(--model rehearsal --shapes 2x160 --rounds 1)
  tiny=(model=tiny model.num_hidden_layers=2 stages.pretrain.seq_len=64 stages.extend.seq_len=256
    stages.pretrain.batch_tokens=256 stages.extend.batch_tokens=512)
  bench+=("${tiny[@]}" bench.seconds=0)
  one_rank+=("${tiny[@]}" --kernels 0)
elif ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "error: $python has no torch that sees a GPU. Set PYTHON, or use --rehearse." >&2
  exit 1
fi

status=0
echo "$(date)${simulate[*]:+, on the simulated GPU}" >> "$out/summary.txt"
# part NAME MINUTES ARGUMENTS...: runs Python for at most that long, and never past the limit for all parts.
part() {
  local name=$1 limit=$(($2 * 60 * patience)) began=$SECONDS verdict="not run: no time was left"
  shift 2
  [[ " ${PARTS:-$name} " == *" $name "* ]] || return 0
  if [[ -n ${MINUTES:-} ]]; then
    local left=$((MINUTES * 60 * patience - SECONDS))
    ((limit <= left)) || limit=$left
  fi
  if ((limit >= 10)); then
    timeout --kill-after=5 "$limit" "${simulate[@]}" "$python" "$@" 2>&1 | tee "$out/$name.txt"
    case ${PIPESTATUS[0]} in
      0) verdict=passed ;;
      124 | 137) verdict="cut short" ;;
      *) verdict=FAILED ;;
    esac
  fi
  [[ $verdict == passed ]] || status=1
  echo "$name: $verdict, $((SECONDS - began)) s" | tee -a "$out/summary.txt"
}

part kernel_tests 15 "${pytest[@]}" tests/gpu/test_kernels.py
part bench_20b 20 -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node gpu \
  -m gptoss_train bench "${bench[@]}"
part training_tests 30 "${pytest[@]}" tests/gpu/test_training.py tests/gpu/test_memory.py tests/gpu/test_bf16_state.py
part inference_tests 15 "${pytest[@]}" tests/gpu/test_inference.py
part one_gpu_tests 20 "${pytest[@]}" -k gpu tests/gpu/test_offloading.py tests/engine/test_adapters.py \
  tests/training/test_adapter_exports.py tests/docs/test_one_gpu_guide.py
part replica_tests 10 "${pytest[@]}" -k on_the_gpu tests/engine/test_replicas.py
part distillation_tests 10 "${pytest[@]}" -k on_the_gpu tests/engine/test_distillation.py \
  tests/reshaping/test_experts_and_layers.py
part one_rank 10 -m benchmarks.speed.one_rank "${one_rank[@]}"
part layer_pair 10 -m benchmarks.speed.layer_pair --rounds 3 "${sizes[@]}"
part step_small 10 -m benchmarks.speed.step "${sizes[@]}"
part attention 5 -m benchmarks.speed.attention --rounds 2 "${sizes[@]}"
part moe 5 -m benchmarks.speed.moe "${sizes[@]}"
part loss 5 -m benchmarks.speed.loss "${sizes[@]}"
part step_20b_slice 15 -m benchmarks.speed.step --model 20b_slice --shapes 2x4096 --apart --only train transformers "${sizes[@]}"

printf '\nResults are in %s:\n' "$out"
cat "$out/summary.txt"
exit $status
