"""The CUDA co-attention kernel and its TensorRT plugin."""
