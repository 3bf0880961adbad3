"""`gptoss bench`: what this hardware does, measured with no data. Start reading at bench_command.py."""
