"""The reference of each operator: its exact results, and the error that correct floating-point arithmetic may add.

A golden takes its operator's arguments as numpy arrays (or other arrays with an array namespace) and computes in
their dtype. Every golden also takes these keywords:

- `upstream` maps outputs to their upstream gradients. With it, each `grad_<input>` is returned as well.
- `precision` specifies the allowed roundings. Without it, every error is zero.
- `batch` describes the whole problem when the arguments are a block of its rows. Sums over rows are then partial.
"""
