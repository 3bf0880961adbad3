# Muon for the matrices of attention and of the experts, and AdamW for the rest.
defaults:
  - _self_
  # This brings the values that were tuned on the chosen recipe, if tuned/ has a file for it.
  - optional tuned@_here_: muon_${oc.select:recipe}

name: muon
vector_lr_ratio: 10.0
