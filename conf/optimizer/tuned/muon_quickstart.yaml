# A faster-decaying first moment suits a run of a few hundred steps from random weights.
# See docs/reference/optimizers.md.
beta1: 0.8
