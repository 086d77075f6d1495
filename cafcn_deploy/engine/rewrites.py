"""Rewrites that change a graph's speed and not its results."""

import onnx

from cafcn_deploy.backends.base import Variant


def rewrite_exactly(model: onnx.ModelProto, variant: Variant) -> onnx.ModelProto:
    return model
