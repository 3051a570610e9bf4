"""`kernelproof bench`: verifies implementations, then times them side by side."""
