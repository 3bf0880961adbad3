"""Starting weights of another shape, made from weights that exist. `tools/reshape.py` puts these parts together.

Each change is a `Weights` that reads from the one before it, range by range, so none of them holds a model. They all
take and give the parameters of gpt-oss as published: an untied head, every bias, and no adapter or shared expert.
"""
