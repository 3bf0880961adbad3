# Muon for the matrices of attention and of the experts, and AdamW for the rest. docs/optimizers.md has the trials
# behind these values.
name: muon
beta1: 0.8
vector_lr_ratio: 10.0
