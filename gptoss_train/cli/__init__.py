"""The commands, from a shell (`main.py`) or from Python (`api.py`). This is the only package that imports Hydra.

`app.py` turns a command line into a checked config, and the `*_commands.py` modules act on it. They import torch only
once they have a config, so that `--help` and a refusal of a bad setting come at once.

`config/stated.py` defines the words *stated*, *preset* and *entry*, and `config/train.py` *run* and *launch*.
"""
