"""Lets `python -m gptoss_train` stand in for `gptoss`, as torchrun needs."""

from gptoss_train.cli.main import main

main()
