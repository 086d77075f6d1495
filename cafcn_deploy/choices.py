"""The values that options take. `--help` reads them, so this file imports nothing heavy."""

from typing import Literal

BackendName = Literal["auto", "tensorrt", "tensorrt-rtx", "openvino", "onnxruntime", "torch"]
Precision = Literal["auto", "fp32", "fp16", "bf16", "int8"]
Attention = Literal["auto", "plugin", "native"]

SAVE_FOLDERS = {
    "mask": "masks",
    "overlay": "overlays",
    "cutout": "cutouts",
    "sheet": "sheets",
    "attention": "attention",
}
"""What `--save` takes, and the subfolder that each goes to."""
