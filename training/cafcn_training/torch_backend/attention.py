"""The CUDA co-attention kernel, on PyTorch's tensors."""

import torch
from torch import Tensor

from cafcn_kernels.launch import ALIGNMENT, Kernel
from cafcn_kernels.problem import Problem, batch_size


def fused_coattention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, weights: Tensor) -> Tensor:
    inputs = [_packed(x) for x in (query, key.to(query.dtype), value.to(query.dtype), bias.float(), weights.float())]
    problem = Problem.from_shapes([x.shape for x in inputs], half=query.dtype == torch.float16)
    batches = [len(x) for x in inputs]
    out = query.new_empty((batch_size(batches), problem.queries, problem.channels))
    stream = torch.cuda.current_stream().cuda_stream
    Kernel(problem, len(out)).launch([x.data_ptr() for x in inputs], batches, out.data_ptr(), stream)
    return out


def _packed(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format) if x.data_ptr() % ALIGNMENT else x.contiguous()
