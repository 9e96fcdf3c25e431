"""Training as plain transformers and peft do it, one sequence at a time, with the losses written from the papers."""

from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from torch.nn.functional import logsigmoid
from transformers import AutoConfig, AutoTokenizer, BitsAndBytesConfig

from tests.families import own_class


def load_base(folder, bits=None):
    quantization = {
        None: None,
        4: BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
        8: BitsAndBytesConfig(load_in_8bit=True),
    }[bits]
    model = own_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", quantization_config=quantization, device_map="cpu"
    )
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
        if hasattr(module, "init_8bit_state"):
            # Without this, peft's DoRA loses an 8-bit layer's scales after one pass on the CPU.
            module.register_forward_hook(lambda layer, *_: setattr(layer.weight, "SCB", layer.state.SCB))
    return model


def without_dropout(model):
    model.eval()
    for module in model.modules():
        if type(module).__name__ == "Linear8bitLt":
            module.train()
    return model


def make_adapter(base, folder, bits=None, **options):
    """An adapter by peft alone. Its B is not zero, or A would get no gradient."""
    torch.manual_seed(1)
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    model = get_peft_model(load_base(base, bits), LoraConfig(**options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "magnitude" in name:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=False)
    return Path(folder)


def load_tuned(base, adapter=None, bits=None):
    model = load_base(base, bits)
    if adapter:
        model = PeftModel.from_pretrained(model, adapter, is_trainable=True, strict_adapter_check="error")
    return without_dropout(model)


def answer_logprobs(model, tokenizer, prompt, answer):
    turns = [{"role": "user", "content": prompt}]
    context = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    ids = torch.tensor(tokenizer.apply_chat_template([*turns, {"role": "assistant", "content": answer}])["input_ids"])
    logprobs = model(input_ids=ids[None], use_cache=False).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    return logprobs[len(context) - 1 : -1, 0]  # without the newline after the end of the turn


def train(base, rows, method, *, adapter=None, bits=None, batch_size=4, rate=0.05, beta=0.1):
    """SGD over the rows in order. Returns each step's loss and gradient norm, and the trained tensors."""
    model, tokenizer = load_tuned(base, adapter, bits), AutoTokenizer.from_pretrained(base)

    def scores(batch, side):
        return [answer_logprobs(model, tokenizer, row["prompt"], row[side]) for row in batch]

    def reward_gaps(batch):
        pairs = zip(scores(batch, "chosen"), scores(batch, "rejected"), strict=True)
        return torch.stack([chosen.sum() - rejected.sum() for chosen, rejected in pairs])

    def log_odds(sides):
        likelihood = torch.stack([side.mean() for side in sides]).exp()
        return (likelihood / (1 - likelihood)).log()

    with torch.no_grad():
        reference = reward_gaps(rows) if method == "dpo" else None
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, steps = torch.optim.SGD(parameters, lr=rate), []
    for start in range(0, len(rows), batch_size):
        batch = rows[start : start + batch_size]
        if method == "sft":
            loss = -torch.cat(scores(batch, "completion")).mean()
        elif method == "dpo":
            loss = -logsigmoid(beta * (reward_gaps(batch) - reference[start : start + batch_size])).mean()
        else:
            chosen, rejected = scores(batch, "chosen"), scores(batch, "rejected")
            loss = -torch.cat(chosen).mean() - beta * logsigmoid(log_odds(chosen) - log_odds(rejected)).mean()
        loss.backward()
        norm = torch.cat([parameter.grad.flatten() for parameter in parameters if parameter.grad is not None]).norm()
        steps.append((loss.item(), norm.item()))
        optimizer.step()
        optimizer.zero_grad()
    return steps, get_peft_model_state_dict(model, save_embedding_layers=False) if adapter else model.state_dict()


def descend(model, batches, loss_of, rate=0.05):
    """SGD on any loss. Returns each step's loss and gradient norm."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, steps = torch.optim.SGD(parameters, lr=rate), []
    for batch in batches:
        (loss := loss_of(batch)).backward()
        steps += [loss.item(), torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None]).item()]
        optimizer.step()
        optimizer.zero_grad()
    return steps


def saved_tensors(folder):
    adapter = Path(folder) / "adapter_model.safetensors"
    if Path(folder, "task.json").exists() and not adapter.exists():
        return load_file(Path(folder, "model.safetensors"))
    return load_file(adapter) if adapter.exists() else load_base(folder).state_dict()


def update_error(start, expected, actual):
    """How far `actual` is from `expected`, relative to the update that led there from `start`."""
    assert expected.keys() == actual.keys()
    update = torch.cat([(expected[name] - start[name]).flatten() for name in expected]).norm()
    assert update > 0
    return (torch.cat([(expected[name] - actual[name]).flatten() for name in expected]).norm() / update).item()
