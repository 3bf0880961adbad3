"""Turns conversations into token ids with a loss mask, for supervised fine-tuning.

`row_schema` parses a file's row. It uses `messages` to normalize the messages, and `marks` to read which of them are
trained on. `template` renders the conversation as text, and `encoder` tokenizes that.
"""
