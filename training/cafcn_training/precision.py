"""Mixed precision, where the device has it."""

import torch

# Emulated BF16 is slower than FP32, so a CPU mixes precisions only where it has the instructions.
_CPU_HAS_BF16 = torch.cpu._is_avx512_bf16_supported()


def mixed(device: torch.device) -> torch.autocast:
    enabled = torch.cuda.is_bf16_supported() if device.type == "cuda" else _CPU_HAS_BF16
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)
