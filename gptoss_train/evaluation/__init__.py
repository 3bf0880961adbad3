"""Held-out loss, retrieval, lm-evaluation-harness tasks, and text generation.

`evaluator` measures a model on held-out text, both during training and in `gptoss eval`, whose course is in
`eval_command`. The package reaches the model only through the engine's `Scorer` and `Decoder`, so the same code runs
under every layout. Only `generation` calls a whole model directly.
"""
