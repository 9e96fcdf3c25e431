"""`Ops` for a GPU. Each kernel is checked before its first use on a shape, and falls back alone, at any time."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tunecli.kernels.gpu.chains import AttentionPath
from tunecli.kernels.gpu.check import check_attention, check_op
from tunecli.kernels.gpu.flash import FlashAttention
from tunecli.kernels.gpu.padded import MatmulAttention, SdpaAttention
from tunecli.kernels.ops import Activation, AttentionSpec, Ops


def gpu_ops(device: torch.device, dtype: torch.dtype, say: Callable[[str], None]) -> "GpuOps":
    """Returns the ops that this device and this build of torch have kernels for."""
    if device.type != "cuda":  # MPS's SDPA holds all scores when it is differentiated
        return GpuOps(attention_paths(has_flash=False, holds_scores=True), None, say)
    has_sm80 = torch.cuda.get_device_capability(device) >= (8, 0)
    if is_emulated := dtype == torch.bfloat16 and not has_sm80:
        say("This card only emulates bf16, which is slow. train.precision: fp16 is its fast type.")
    has_flash = has_sm80 and torch.backends.cuda.is_flash_attention_available()
    paths = attention_paths(has_flash=has_flash, holds_scores=is_emulated)
    try:
        from tunecli.kernels.gpu.triton_ops import TritonOps
    except ImportError as error:
        say(f"The Triton kernels are off, and slower ones run instead: {error}.")
        return GpuOps(paths, None, say)
    return GpuOps(paths, TritonOps(), say)


def attention_paths(*, has_flash: bool, holds_scores: bool = False) -> list[AttentionPath]:
    """Returns the paths to try, the fastest first."""
    flash = [FlashAttention(shared=False), FlashAttention(shared=True)] if has_flash else []
    return [*flash, SdpaAttention(holds_scores=holds_scores), MatmulAttention()]


class GpuOps(Ops):
    token_multiple = 1
    least_saving = 0.02  # gathering the shared keys costs about a hundredth of a layer, by the bytes that it moves

    def __init__(self, paths: Sequence[AttentionPath], triton: Ops | None, say: Callable[[str], None]) -> None:
        self.is_native = triton is not None
        self._paths, self._triton, self._say = paths, triton, say
        self._works: dict[Hashable, bool] = {}  # by a kernel's name and the kind of its arguments

    def check(self, compare: Callable[[], None]) -> None:
        """Runs a kernel's check. Tensors without values can't be compared, so a run on those overrides this."""
        compare()

    @contextmanager
    def _falling_back(self, name: str, kind: Hashable) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a driver or a compiler may fail in any way
            if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):  # as MPS says it
                raise  # the step is tried again in smaller pieces
            self._works[name, kind] = False
            reason = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
            self._say(f"{name} is off, and a slower kernel runs instead: {reason}.")

    def _is_on(self, name: str, kind: Hashable, compare: Callable[[], None]) -> bool:
        if (name, kind) not in self._works:
            with self._falling_back(name, kind):
                self.check(compare)
                self._works[name, kind] = True
        return self._works[name, kind]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        return _Attention.apply(self, spec, query, key, value, spec.sinks)

    def on_best_path(self, states: Sequence[Tensor], spec: AttentionSpec, run: Callable[[AttentionPath], Any]) -> Any:
        query, key, value = states
        kind = query.dtype, query.shape[1:], key.shape[1], value.shape[-1], spec.softcap, spec.sinks is None
        # All are checked at once, and so when the model is loaded.
        for path in [p for p in self._paths if self._is_on(p.name, kind, partial(check_attention, p, states, spec))]:
            if path.takes(query, value, spec):
                with self._falling_back(path.name, kind):
                    return run(path)
        raise NotImplementedError("no attention kernel works on this device")

    def _guarded(self, name: str, kernel: Callable[..., Any], twin: Callable[..., Any], *arguments: Any) -> Any:
        kind = tuple((each.dtype, each.shape[-1]) if isinstance(each, Tensor) else each for each in arguments)
        if self._is_on(name, kind, partial(check_op, kernel, twin, arguments)):
            with self._falling_back(name, kind):
                return kernel(*arguments)
        return twin(*arguments)

    def _run(self, op: str, *arguments: Any) -> Any:
        twin = getattr(super(), op)
        if self._triton is None:
            return twin(*arguments)
        return self._guarded(f"Triton's {op}", getattr(self._triton, op), twin, *arguments)

    def weight_gradient(self, d_output: Tensor, x: Tensor, scale: float) -> Tensor:
        twin = super().weight_gradient
        if x.dtype == torch.float32 or x.device.type in ("cpu", "mps"):
            return twin(d_output, x, scale)
        return self._guarded("Multiplying into fp32", _multiply_into_fp32, twin, d_output, x, scale)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, offset: float = 0.0) -> tuple[Tensor, Tensor]:
        return self._run("rms_norm", x, weight, epsilon, offset)

    def rms_norm_backward(
        self, d_output: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor, offset: float = 0.0
    ) -> Tensor:
        return self._run("rms_norm_backward", d_output, x, weight, inverse_rms, offset)

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
        return self._run("rotary", x, cos, sin, direction)

    def glu(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        return self._run("glu", gate, up, activation)

    def glu_backward(
        self, d_product: Tensor, gate: Tensor, up: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor, Tensor]:
        return self._run("glu_backward", d_product, gate, up, activation)

    def exponentiate(self, logits: Tensor, scale: float, floors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self._run("exponentiate", logits, scale, floors)


def _multiply_into_fp32(d_output: Tensor, x: Tensor, scale: float) -> Tensor:
    """Scales and widens within the matmul, so that fp16 can't overflow on the way."""
    gradient = x.new_empty(d_output.shape[1], x.shape[1], dtype=torch.float32)
    return torch.addmm(gradient, d_output.T, x, torch.float32, beta=0, alpha=scale, out=gradient)


class _Attention(torch.autograd.Function):
    """Saves the same on every path, so that one may take over in the backward pass, or in a checkpoint's second run.

    Only flash attention reads what it has saved, and it comes first, so it never takes over from another path.
    """

    @staticmethod
    def forward(ctx: Any, ops: GpuOps, spec: AttentionSpec, *inputs: Tensor) -> Tensor:
        query, key, value = states = inputs[:3]
        output, kept = ops.on_best_path(states, spec, lambda path: path.forward(query, key, value, spec))
        output = output.detach()  # not a view, which a model may not change in place
        ctx.ops, ctx.spec = ops, spec
        ctx.save_for_backward(*states, output, kept)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        saved, spec = ctx.saved_tensors, ctx.spec
        return None, None, *ctx.ops.on_best_path(saved[:3], spec, lambda path: path.backward(d_output, saved, spec))
