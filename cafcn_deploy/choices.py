"""The values that options take. `--help` reads them, so this file imports nothing heavy."""

from typing import Literal

BackendName = Literal["auto", "tensorrt", "tensorrt-rtx", "openvino", "onnxruntime", "torch"]
Precision = Literal["auto", "fp32", "fp16", "bf16", "int8"]
Attention = Literal["auto", "plugin", "native"]

SINKS = {
    "mask": "pictures:Masks",
    "overlay": "overlays:Overlays",
    "cutout": "pictures:Cutouts",
    "sheet": "sheets:Sheets",
    "attention": "pictures:HeatMaps",
    "coco": "coco:Coco",
    "yolo": "yolo:Yolo",
    "review": "review:Review",
}
"""What `--save` takes, and the class in `outputs/sinks/` that writes each."""
