"""Makes the tensors of a case, in guarded memory."""
