"""A model on devices under a layout: micro-batches, the forward pass, one optimizer step, and inference.

A *layout* is how the work is spread over the ranks: the ZeRO stage, the degrees of expert and sequence parallelism, the
micro-batch size and activation checkpointing. It never changes the maths. Sequence parallelism (`parallel.sequence`) is
what torchtitan calls context parallelism.

Start with `step`. Only `zero` imports DeepSpeed.
"""
