"""All that `fused_kernels` turns on. The rest of the code reaches it through `Kernels` alone."""
