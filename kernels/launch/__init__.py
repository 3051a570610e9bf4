"""What all kernels share: launching, autograd, custom operators and matrix products."""
