"""Tokenizing sources, choosing their held-out text and indexing them. Each result is cached, so it is made once.

Start with preparer.py. data/pipeline.py gives the order of the steps, and data/__init__.py defines the terms.
"""
