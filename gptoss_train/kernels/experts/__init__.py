"""The routed experts: tokens are sorted by expert, taken to the ranks that hold those, and summed back.

`routed` is the operation that the model calls, `dispatch` moves the tokens, `weights` holds the parameters, and
`backends` has the experts' matmuls.

A *row* is one token's copy for one of the `top` experts that it chose. `width` is an expert's intermediate size.

Shapes: rows are [rows, hidden]; gate_up is [experts, hidden, 2 * width]; its bias is [experts, 2 * width]; down is
[experts, width, hidden]; its bias is [experts, hidden].
"""
