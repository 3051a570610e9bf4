"""The built-in Triton kernels. `functional` and `nn` are their public interface."""
