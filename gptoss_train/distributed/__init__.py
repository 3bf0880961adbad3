"""Process groups, agreement between ranks, and the collectives of sequence and expert parallelism."""
