"""The tasks of lm-evaluation-harness, on our own model. Only `harness` and `ruler_data` import it."""
