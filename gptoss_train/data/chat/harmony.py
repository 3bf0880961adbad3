"""Harmony, the format of gpt-oss's conversations. A tokenizer without a template gets ours for it."""

from pathlib import Path

START, MESSAGE, END, CHANNEL = "<|start|>", "<|message|>", "<|end|>", "<|channel|>"
STOPS = ["<|return|>", "<|call|>"]
TOKENS = [START, MESSAGE, END, CHANNEL, "<|constrain|>", *STOPS]
OPENING = f"{START}assistant"  # of a turn of the model
START_ID = 200_006  # in o200k_harmony


def template() -> str:
    return Path(__file__).with_suffix(".jinja").read_text(encoding="utf-8")
