"""`gptoss bench`: measuring the hardware and the training speed, on random tokens. Start at bench_command.py."""
