"""The data pipeline, from text files to packed sequences of tokens. It does not import torch.

Documents are read by `sources`, tokenized into shards and indexed by `preparation`, kept on disk in the formats of
`store`, and packed into sequences by `sampling`. Start reading at pipeline.py.
"""
