"""Turns conversations into token ids with a loss mask, for supervised fine-tuning.

`row_schema` parses a file's row, with `messages` and `marks`. `template` renders it, and `encoder` tokenizes it.
"""
