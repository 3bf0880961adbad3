"""Running the tasks of lm-evaluation-harness on our own, possibly sharded, model. Start reading at task_suite.py.

Normally the harness calls the model. Here the work is split into three steps, so that a task's own code, which may
fail or be slow, never runs between the collectives of a forward pass:

1. On rank 0, the harness builds its requests, which are tokenized.
2. All ranks answer those requests.
3. On rank 0, the harness scores the answers.

Only `harness` and `ruler_data` import the harness.
"""
