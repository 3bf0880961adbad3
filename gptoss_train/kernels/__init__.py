"""The model's fast operations. Each has a reference implementation in plain torch, which tests compare it with."""
