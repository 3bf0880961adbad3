"""The typed settings of every command, and the checks between them. Nothing here imports torch or Hydra.

Start with `train.py`. The docstring below each field is its entry in docs/reference/, which `python -m docs.generate`
writes. `stated.py` tracks which settings the user gave explicitly, and `resume.py` applies those to a resumed run.
"""
