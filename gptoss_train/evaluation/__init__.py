"""Held-out loss, retrieval, lm-evaluation-harness tasks, and text generation.

`evaluator` measures a model on held-out text, both during training and in `gptoss eval`. That command is in
`eval_command`. The package reaches the model only through the engine's `Scorer` and `Decoder`, so the same code runs
however the model is sharded. Only `generation` calls an unsharded model directly.
"""
