# Muon for the matrices of attention and of the experts, and AdamW for the rest. See docs/optimizers.md.
name: muon
other_lr_ratio: 3.0
