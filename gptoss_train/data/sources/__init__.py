"""Where documents come from: files of text, conversations or token ids, the Hugging Face Hub, and the default corpus.

Each `*_source.py` lists the inputs of one kind of source. Start with `input_types.py`, which says what an input is.
"""
