"""Counts what one training step asks of a GPU, without one: the real step runs on tensors that have no values.

They lie on the `meta` device. Unlike torch's fake tensors, they don't make transformers skip its own waits.
"""

import math
import weakref
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, LlamaConfig

from tunecli.config import Config
from tunecli.config.loading import optimizer_options
from tunecli.data.examples import Example, TokenSequence
from tunecli.events import Events
from tunecli.kernels.gpu.ops import GpuOps, attention_paths
from tunecli.kernels.gpu.triton_ops import TritonOps
from tunecli.kernels.logprobs import LogitTransform
from tunecli.methods import create_method
from tunecli.models.adapters import add_adapter
from tunecli.scoring.batcher import MicroBatcher
from tunecli.scoring.frozen_models import create_frozen_model
from tunecli.scoring.token_scorer import TokenScorer
from tunecli.training.memory import Footprint
from tunecli.training.optimizers import LossScale, create_optimizer
from tunecli.training.step import TrainState, train_step

aten = torch.ops.aten
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
TENSORS_A_LAUNCH = 36  # of an operation on lists; the fewest that any of torch's takes
NO_WORK = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten._unsafe_view}


def fused_sdpa(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Chooses a kernel as CUDA would. On other devices, SDPA is a dozen operations that hold all scores."""
    if key.shape[1] != query.shape[1]:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    bias = attn_mask if attn_mask is None else attn_mask.expand(*query.shape[:3], -1)
    return aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, 0.0, is_causal, scale=scale)[0]


_library = torch.library.Library("aten", "IMPL")
_library.impl("scaled_dot_product_attention", fused_sdpa, "AutogradMeta")


@dataclass(eq=False)
class Counter(TorchDispatchMode):
    """Counts launches, waits for the device and its live bytes, and refuses to mix its tensors with the host's."""

    launches: int = 0
    waits: int = 0
    peak_bytes: int = 0
    _bytes: int = 0
    _held: weakref.WeakSet = field(default_factory=weakref.WeakSet)

    def __post_init__(self):
        super().__init__()

    def hold(self, tensors):
        for storage in (each.untyped_storage() for each in tensors if torch.is_tensor(each) and each.is_meta):
            if storage not in self._held:
                self._held.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, count):
        self._bytes += count
        self.peak_bytes = max(self.peak_bytes, self._bytes)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options, kind = options or {}, operation.overloadpacket
        tensors = list(filter(torch.is_tensor, tree_leaves([arguments, options])))
        is_on_device = any(each.is_meta for each in tensors)
        if kind is aten._local_scalar_dense and is_on_device:
            self.waits += 1
            return False if arguments[0].dtype == torch.bool else 1
        if kind is aten._to_copy and options.get("device", tensors[0].device) != tensors[0].device:
            self.waits += not options.get("non_blocking")
            if is_on_device:
                self.launches += 1
                return torch.ones((), dtype=options.get("dtype") or tensors[0].dtype).expand(tensors[0].shape)
        elif is_on_device and any(each.is_cpu and each.ndim for each in tensors):
            raise RuntimeError(f"{operation} takes a tensor that was left on the CPU")
        self.waits += kind is aten.lift_fresh and is_on_device  # torch.tensor(..., device=...)
        # torch 2.11 has this operator for CUDA, but fails on it for tensors without values.
        result = options["out"] if operation is aten.addmm.dtype_out else operation(*arguments, **options)
        results = list(filter(torch.is_tensor, tree_leaves(result)))
        self.hold(results)
        if (is_on_device or any(each.is_meta for each in results)) and not operation.is_view and kind not in NO_WORK:
            takes_lists = kind.__name__.startswith(("_foreach", "_fused_adam"))
            self.launches += math.ceil(len(arguments[0]) / TENSORS_A_LAUNCH) if takes_lists else 1
        return result


class CountedTriton(TritonOps):
    def __init__(self, counter):
        self._counter = counter

    def launch(self, kernel, programs, *arguments, **constants):
        if not all(each.is_meta for each in arguments if torch.is_tensor(each)):
            raise AssertionError(f"{kernel} takes a tensor that was left on the CPU")
        self._counter.launches += 1


class UncheckedOps(GpuOps):
    """Has no values to check a kernel on, and lets no failure pass."""

    def __init__(self, counter, *, has_flash):
        super().__init__(attention_paths(has_flash=has_flash), CountedTriton(counter), self._fail)

    def check(self, compare):
        pass

    def _fail(self, message):
        raise AssertionError(message)


@dataclass(frozen=True)
class Case:
    rows: int
    length: int
    adapter: str = "lora"
    method: str = "sft"
    is_t4: bool = False  # fp16, and no flash attention
    checkpointing: bool | str = False
    micro_batch_tokens: int = 2**20
    shared: int = 4  # tokens that all rows start with
    model: object = field(default_factory=lambda: LlamaConfig(**LLAMA_8B))

    @property
    def dtype(self):
        return torch.float16 if self.is_t4 else torch.bfloat16

    @property
    def config(self):
        sections = {"model": {"name": "-"}, "data": {"train": "-"}, "method": {"name": self.method}, "output": "-"}
        return Config.model_validate(sections | {"adapter": {"type": self.adapter}, "train": {"router_loss": 0}})


def build_model(case):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(case.model, dtype=case.dtype)
    if case.adapter.startswith("q"):
        from bitsandbytes.functional import quantize_blockwise
        from bitsandbytes.nn import Linear4bit, Params4bit

        quantize_blockwise(torch.ones(4096))  # it keeps its table for good, on the device that it first runs on
        for name, dense in list(model.base_model.named_modules()):
            if isinstance(dense, torch.nn.Linear):
                layer = Linear4bit(dense.in_features, dense.out_features, False, case.dtype, device="meta")
                layer.weight = Params4bit(dense.weight.data, quant_type="nf4", module=layer)._quantize("meta")
                model.base_model.set_submodule(name, layer)
        model.is_loaded_in_4bit = True
    return model


def resident(model, optimizer):
    """Gives the optimizer the state of an earlier step, and returns all that is on the device between steps."""
    for weight in (each for group in optimizer.param_groups for each in group["params"]):
        moments = {name: torch.empty_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = moments | {"step": weight.new_empty(())}
    scales = [each.quant_state.absmax for each in model.parameters() if hasattr(each, "quant_state")]
    return [*model.parameters(), *model.buffers(), *scales, *tree_leaves(list(optimizer.state.values()))]


def examples(case):
    """Returns rows whose first eighth is a prompt, with two answers each for a method on pairs."""
    rng, trained = np.random.default_rng(0), np.arange(case.length) >= max(case.length // 8, case.shared)
    ids = rng.integers(1, 100, (case.rows, 1 if case.method == "sft" else 2, case.length), np.int32)
    ids[:, 1:, ~trained], ids[..., : case.shared] = ids[:, :1, ~trained], 0
    return [Example(tuple(TokenSequence(each, trained) for each in row), index) for index, row in enumerate(ids)]


def count_tunecli(case):
    """Returns the counts of a run's second step, and the memory plan's footprint."""
    counter, config, model = Counter(), case.config, build_model(case)
    with torch.device("meta"):
        model = add_adapter(model, config.adapter, "CAUSAL_LM")
        skeleton = add_adapter(AutoModelForCausalLM.from_config(case.model), config.adapter, "CAUSAL_LM")
    base = SimpleNamespace(config=case.model, text_config=case.model)
    footprint = Footprint.of(skeleton, base, config.adapter, case.dtype, fast=True)
    scorer, method = TokenScorer(model, case.dtype), create_method(config)
    scorer.use(UncheckedOps(counter, has_flash=not case.is_t4), fused=True)
    scorer.transform = LogitTransform()
    if case.checkpointing:
        scorer.checkpoint_activations(offload=case.checkpointing == "offload")
    optimizer = create_optimizer(model, optimizer_options(config), 0.01, lambda name: 1e-4)
    steps = SimpleNamespace(batch=lambda step: examples(case), total_steps=3, steps_per_epoch=3)
    plan = SimpleNamespace(config=config, steps=steps, base=base, encoder=None, rewards=None)
    batcher, frozen = MicroBatcher(scorer, case.micro_batch_tokens), {"train": create_frozen_model(method, case.rows)}
    state = TrainState(plan, method, batcher, optimizer, LossScale(), frozen)
    counter.hold(resident(model, optimizer))
    with counter:
        for step in (1, 2):
            counter.launches = counter.waits = 0
            train_step(state, step, 1.0, Events())
    return counter, footprint


def count_plain(case):
    """Counts an SFT step of transformers and peft at its leanest: one pass, no padding, no autocast, fused AdamW."""
    counter, model = Counter(), build_model(case)
    with torch.device("meta"):
        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()
    if case.checkpointing:
        for layer in model.get_decoder().layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    weights = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, fused=True)
    counter.hold(resident(model, optimizer))
    with counter:
        ids = torch.zeros(case.rows, case.length, dtype=torch.long).to("meta", non_blocking=True)
        loss = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids, use_cache=False).loss
        loss.backward()
        gradients = [each.grad for each in weights]
        torch._foreach_mul_(gradients, 1 / torch.stack(torch._foreach_norm(gradients)).norm().clamp(min=1))
        optimizer.step()
        loss.item()
    return counter


def print_counts():
    cases = {
        "LoRA, 8 rows of 512": Case(8, 512),
        "LoRA, 8 rows of 512 that share 256": Case(8, 512, shared=256),
        "QLoRA, 8 rows of 512": Case(8, 512, "qlora"),
        "QLoRA on a T4, a row of 2,048, checkpointed": Case(1, 2048, "qlora", is_t4=True, checkpointing=True),
        "QLoRA, a row of 32,768, offloaded": Case(1, 32768, "qlora", checkpointing="offload"),
    }
    print(
        "| Llama 3.1 8B, SFT | launches: plain, tunecli | waits: plain, tunecli | GiB: plain, tunecli | planned GiB |"
    )
    print("| --- " * 5 + "|")
    for name, case in cases.items():
        plain, (ours, footprint) = count_plain(case), count_tunecli(case)
        tokens = case.shared + case.rows * (case.length - case.shared)
        cells = [
            name,
            f"{plain.launches:,}, {ours.launches:,} ({ours.launches / plain.launches:.2f})",
            f"{plain.waits}, {ours.waits}",
            f"{plain.peak_bytes / 2**30:.1f}, {ours.peak_bytes / 2**30:.1f}",
            f"{footprint.total_bytes(tokens, case.checkpointing) / 2**30:.1f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
