"""Does QK-clip save a run whose attention logits explode, and does it harm one whose logits do not?

    python -m benchmarks.experiments.qk_clip [--out FOLDER]

`model=tiny` trains with Muon on the default corpus. A model this small needs far too high a rate for its logits to
grow as those of a large one do over a long run. The picture goes to OUT/qk_clip.png.
"""

import numpy as np
from matplotlib.figure import Figure

from benchmarks.experiments.trials import RATE, STEPS, Trials, options, print_header, print_row
from gptoss_train.tools.charts import windowed_means

RUNS = [(3e-3, "null"), (3e-3, 30), (0.024, "null"), (0.024, 30)]  # the rate, and optimizer.qk_clip


def main() -> None:
    trials, common = Trials(options(__doc__).parse_args()), ["optimizer=muon", f"{STEPS}=266"]
    done = trials([*common, f"{RATE}={rate}", f"optimizer.qk_clip={limit}"] for rate, limit in RUNS)
    figure = Figure((9, 3.9), layout="constrained")
    logits, losses = figure.subplots(1, 2)
    print_header("Rate", "qk_clip", "Largest max_attention_logit", "Held-out loss")
    for (rate, limit), run in zip(RUNS, done, strict=True):
        table = np.array([[step[key] for key in ("step", "max_attention_logit", "loss")] for step in run.steps], float)
        print_row(rate, limit, f"{np.nanmax(table[:, 1]):,.0f}", f"{run.loss:.3f}")
        logits.semilogy(*table[:, :2].T, linewidth=1, label=f"rate {rate}, qk_clip={limit}")
        losses.plot(*windowed_means(table[20:, ::2], 10).T)
    logits.set(xlabel="step", ylabel="max_attention_logit")
    losses.set(xlabel="step", ylabel="training loss, mean of 10 steps")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(trials.out / "qk_clip.png", dpi=100)


if __name__ == "__main__":
    main()
