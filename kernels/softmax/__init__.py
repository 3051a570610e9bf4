"""The softmax kernels, which log_softmax and both cross entropies use."""
