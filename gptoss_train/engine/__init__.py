"""A model on devices under a layout: micro-batches, the forward pass, one optimizer step, and inference.

A *layout* is how the work is spread over the ranks: the ZeRO stage, the expert and sequence degrees, the micro-batch
size and recomputation. It never changes the maths. Start with `step`. Only `zero` imports DeepSpeed.
"""
