"""What TensorRT and TensorRT-RTX share. Their module comes as an argument, since it has several names."""
