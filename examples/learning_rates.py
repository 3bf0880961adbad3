"""Pretrain at three learning rates in one process, and print each run's held-out loss.

    python examples/learning_rates.py [overrides]

Each learning rate has its own run folder, so running the script again resumes the unfinished runs.
"""

import json
import sys

import gptoss_train

if __name__ == "__main__":
    losses = {}
    for lr in (1e-3, 3e-3, 1e-2):
        config = gptoss_train.compose(["run.dir=runs/learning_rates", "run.until=pretrain", *sys.argv[1:]])
        config.stages["pretrain"].lr = lr
        config.run.dir += f"/lr={lr:g}"
        result = gptoss_train.train(config)
        if result.interrupted:
            sys.exit()
        last_evaluation = (result.dir / "evaluations.jsonl").read_text().splitlines()[-1]
        losses[lr] = json.loads(last_evaluation)["loss"]
    for lr, loss in losses.items():
        print(f"lr {lr:<6g} held-out loss {loss:.4f}")
