"""The special tokens and the chat template of harmony, the conversation format of gpt-oss.

A tokenizer that has no chat template of its own is given this one.
"""

from pathlib import Path

START = "<|start|>"
MESSAGE = "<|message|>"
END = "<|end|>"
CHANNEL = "<|channel|>"
# The model ends its turn with <|return|> after a final answer, and with <|call|> after a tool call.
STOPS = ["<|return|>", "<|call|>"]
TOKENS = [START, MESSAGE, END, CHANNEL, "<|constrain|>", *STOPS]

# The generation prompt, which opens a turn of the model.
OPENING = f"{START}assistant"
# The id of START in the released tokenizer, o200k_harmony.
START_ID = 200_006


def template() -> str:
    """Return the Jinja source of our chat template for harmony."""
    return Path(__file__).with_suffix(".jinja").read_text(encoding="utf-8")
