"""Training a run: its settings and start-up, the `Trainer` and its loop, the guards, and the user's callbacks.

Read `trainer.py` first. `job.py` builds a `Trainer` from what `startup.py` prepares, and another after each rollback.
"""
