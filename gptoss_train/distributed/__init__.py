"""Process groups, agreement between ranks, and the collectives of sequence and expert parallelism.

Sequence parallelism (the key parallel.sequence) is what torchtitan calls context parallelism.
"""
