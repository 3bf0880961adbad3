"""Does QK-clip save a run whose attention logits explode, and does it harm one whose logits do not?

    python -m benchmarks.experiments.qk_clip [--out FOLDER]

`model=tiny` trains with Muon on the default corpus. A model this small needs far too high a learning rate for its
logits to grow as those of a large one do over a long run. The picture goes to OUT/qk_clip.png.
"""

import numpy as np
from matplotlib.figure import Figure

from benchmarks.experiments.trials import LR_KEY, STEPS_KEY, Trials, make_parser, print_header, print_row
from gptoss_train.tools.charts import windowed_means

RUNS = [(3e-3, "null"), (3e-3, 30), (0.024, "null"), (0.024, 30)]  # the learning rate, and optimizer.qk_clip


def main() -> None:
    trials = Trials(make_parser(__doc__).parse_args())
    common = ["optimizer=muon", f"{STEPS_KEY}=266"]
    runs = trials([*common, f"{LR_KEY}={lr}", f"optimizer.qk_clip={limit}"] for lr, limit in RUNS)
    figure = Figure((9, 3.9), layout="constrained")
    logit_axes, loss_axes = figure.subplots(1, 2)
    print_header("Learning rate", "qk_clip", "Largest max_attention_logit", "Held-out loss")
    for (lr, limit), run in zip(RUNS, runs, strict=True):
        # Both are [steps, 2]. A value that was not logged becomes NaN.
        logits = np.array([(step["step"], step["max_attention_logit"]) for step in run.steps], float)
        losses = np.array([(step["step"], step["loss"]) for step in run.steps], float)
        print_row(lr, limit, f"{np.nanmax(logits[:, 1]):,.0f}", f"{run.loss:.3f}")
        logit_axes.semilogy(*logits.T, linewidth=1, label=f"lr={lr}, qk_clip={limit}")
        loss_axes.plot(*windowed_means(losses[20:], 10).T)
    logit_axes.set(xlabel="step", ylabel="max_attention_logit")
    loss_axes.set(xlabel="step", ylabel="training loss, mean of 10 steps")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(trials.out / "qk_clip.png", dpi=100)


if __name__ == "__main__":
    main()
