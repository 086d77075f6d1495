"""Rewrites ONNX to ONNX: FP16, INT8 and the plugin's node."""
