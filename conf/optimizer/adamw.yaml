# AdamW for all parameters.
defaults:
  - _self_
  # This brings the values that were tuned on the chosen recipe, if tuned/ has a file for it.
  - optional tuned@_here_: adamw_${oc.select:recipe}

name: adamw
