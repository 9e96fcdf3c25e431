"""Compiles every Triton kernel for a card that need not be there, as `TritonOps` launches it for a large model.

`python compile_triton.py 75 80` prints, as JSON, each card's kernels with the shared memory that they need.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tunecli.kernels.gpu.triton_ops import TritonOps

TYPES = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16", int: "i32", float: "fp32"}


class Compiling(TritonOps):
    def __init__(self, capability):
        self.target, self.shared = GPUTarget("cuda", capability, 32), {}

    def launch(self, kernel, programs, *arguments, num_warps, **constants):
        types = [TYPES[getattr(each, "dtype", type(each))] for each in arguments] + ["constexpr"] * len(constants)
        types = [parameter.annotation_type or each for parameter, each in zip(kernel.params, types, strict=True)]
        aligned = {(place,): [["tt.divisibility", 16]] for place, each in enumerate(types) if each[0] == "*"}
        source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants, aligned)
        compiled = triton.compile(source, target=self.target, options={"num_warps": num_warps})
        assert compiled.asm["cubin"]
        self.shared[kernel.__name__] = max(compiled.metadata.shared, self.shared.get(kernel.__name__, 0))


def compile_all(capability):
    def empty(*shape, dtype=torch.bfloat16 if capability >= 80 else torch.float16):
        return torch.empty(shape, dtype=dtype, device="meta")

    ops = Compiling(capability)
    for width in (128, 5376):  # of a head, and Gemma 3 27B's
        x, weight = empty(100, width), empty(width)
        ops.rms_norm_backward(x, x, weight, ops.rms_norm(x, weight, 1e-6)[1])
    ops.rotary(empty(100, 32, 128), empty(100, 1, 128), empty(100, 1, 128), 1)
    for activation in ("silu", "gelu_tanh"):
        ops.glu_backward(ops.glu(x, x, activation), x, x, activation)
    ops.exponentiate(empty(2048, 29952), 1.0, empty(2048, 1, dtype=torch.float32))
    return ops.shared


if __name__ == "__main__":
    print(json.dumps({card: compile_all(int(card)) for card in sys.argv[1:]}))
