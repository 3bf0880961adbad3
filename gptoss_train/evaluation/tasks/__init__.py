"""Running the tasks of lm-evaluation-harness on our own, possibly sharded, model. Start reading at task_suite.py.

The harness expects to call a model. Here it runs on rank 0 alone, and only before and after the model does: it builds
its requests, all ranks answer them as plain tokens, and the harness then scores the answers. A task's code therefore
never runs between two collectives. Only `harness` and `ruler_data` import the harness.
"""
