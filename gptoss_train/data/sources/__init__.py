"""Where documents come from: files of text, conversations or token ids, the Hugging Face Hub, and the default corpus.

Each `*_source.py` lists the inputs of one kind of source. Start with `input_types.py`, which says what an input is.

A run keeps the `reader_version` of its sources, so that a resume gives the same sequences. Version 1, for which
`config.is_first_reader` is true, ignores splits, loss masks and the headers of token files, and makes fewer checks.
"""
