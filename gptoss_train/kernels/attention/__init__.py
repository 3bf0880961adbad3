"""Causal attention with sinks over packed documents.

A sink is a learned logit, one for each query head, that joins the softmax denominator and has no value. `operation`
is what the model calls, `cpu` and `cuda` are its back ends, and `selection` chooses one and checks it at start-up.

Shapes throughout: q and the output are [tokens, heads, dim]; k and v are [tokens, kv_heads, dim]; sinks are [heads];
the log-sum-exp (lse) is [heads, tokens] in fp32 or better. `window` is the number of keys that a query sees, its own
included. It is None on a *full* layer, whose queries see all earlier tokens of their document.
"""
