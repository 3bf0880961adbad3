# This value was tuned on the default recipe, from random weights. See docs/reference/optimizers.md.
vector_lr_ratio: 10.0
