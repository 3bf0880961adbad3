"""Tokenizers: training a BPE, reading and writing Hugging Face's files, adding tokens, and decoding in bulk."""
