"""`gptoss compare`: several runs side by side."""
