"""Training a run: its settings and start-up, the `Trainer` and its loop, the guards, and the user's callbacks.

Read `trainer.py` first. `job.py` builds a `Trainer` from what `startup.py` prepares, and another after each rollback.

A *run* is one training of a model, with its own folder. A *launch* is one invocation of `gptoss train` on it, so a run
that is resumed has several. Its *recipe* is a list of *stages*: training phases such as pretraining and context
extension, which have nothing to do with pipeline stages.
"""
