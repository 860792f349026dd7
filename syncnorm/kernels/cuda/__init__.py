"""CUDA kernels: `.cu` sources, compiled on first use and launched through CuPy."""
