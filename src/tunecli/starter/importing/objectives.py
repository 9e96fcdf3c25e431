"""Translates the options of TRL's trainers, which Axolotl runs too, and which LLaMA-Factory's follow."""

import os
from typing import Any

from tunecli.starter.importing.translation import Translation

_DPO_LOSSES = ("sigmoid", "ipo", "hinge")
_NORMALIZERS = {"dapo": "tokens", "bnpo": "tokens", "grpo": "sequences", "dr_grpo": "constant"}
_DIVERGENCES = {0: "forward", 0.5: "jsd", 1: "reverse"}
_ACCURACY = {"name": "final_number_match"}
# TRL's own rewards, which its script takes by name. `accuracy` is Open R1's name for the first.
_REWARDS: dict[str, dict[str, Any]] = {
    "accuracy_reward": _ACCURACY,
    "reasoning_accuracy_reward": _ACCURACY,
    "accuracy": _ACCURACY,
    "think_format_reward": {"name": "regex", "pattern": "^<think>(?!.*<think>).*</think>"},
}


def translate_method(t: Translation) -> None:
    if t.method in ("dpo", "orpo", "simpo", "kto"):
        t.set("method.beta", t.get("beta", float, 0.1), "beta")
    if translate := _OPTIONS.get(t.method):
        translate(t)


def _dpo(t: Translation) -> None:
    losses = t.get("loss_type", list, ["sigmoid"])
    weights = dict(zip(losses, _weights(t, "loss_weights", len(losses)), strict=True))
    sft_weight = weights.pop("sft", 0) + t.get("rpo_alpha", float, 0)
    loss = next((name for name in weights if name in _DPO_LOSSES), "sigmoid")
    if weights != {loss: 1}:
        reason = f"method.loss is one of {', '.join(_DPO_LOSSES)}, at weight 1, so {loss} is used"
        t.refuse("loss_type loss_weights", reason)
    t.set("method.loss", loss, "loss_type loss_weights")
    if sft_weight:
        t.set(
            "method.sft_weight",
            sft_weight,
            "rpo_alpha loss_weights" if t.keys("rpo_alpha loss_weights") else "loss_type",
        )
    if loss == "sigmoid":
        t.copy("label_smoothing", "method.label_smoothing")
    t.skip("label_smoothing", f"no effect with the {loss} loss")


def _orpo(t: Translation) -> None:
    if t.defaults.get("nll_on_prompt"):
        t.set("method.nll_on_prompt", True)


def _simpo(t: Translation) -> None:
    t.copy("simpo_gamma", "method.gamma")
    if t.get("cpo_alpha", float):
        t.refuse("cpo_alpha", "simpo has no SFT term")
        if not t.keys("cpo_alpha"):
            t.remarks.append("Their default cpo_alpha of 1 adds an SFT term, which simpo doesn't have.")


def _kto(t: Translation) -> None:
    t.copy("desirable_weight", "method.desirable_weight")
    t.copy("undesirable_weight", "method.undesirable_weight")
    if t.get("loss_type", list) == ["kto"]:
        t.skip("loss_type", "tunecli always does so")


def _grpo(t: Translation) -> None:
    _rewards(t)
    t.set("method.generations", t.get("num_generations", int, 8), "num_generations")
    t.set("method.max_new_tokens", t.get("max_completion_length", int, 512), "max_completion_length")
    t.copy("temperature", "method.temperature")
    t.copy("beta", "method.beta")
    t.copy("mask_truncated_completions", "method.mask_truncated", bool)
    if (loss := t.get("loss_type", str)) in _NORMALIZERS:
        t.set("method.normalizer", _NORMALIZERS[loss], "loss_type")
    else:
        t.refuse("loss_type", f"tunecli has {', '.join(_NORMALIZERS)}, so dapo is used")
    if (scale := t.get("scale_rewards", str)) == "batch":
        t.refuse("scale_rewards", "advantages are scaled within their group")
    elif scale:
        t.set("method.scale_rewards", scale.lower() not in ("none", "false", "no", "off"), "scale_rewards")
    t.copy("num_iterations", "method.updates", int, "counts of steps are divided by it")
    if t.get("num_iterations", int, 1) > 1:
        t.copy("epsilon", "method.clip")
        t.copy("epsilon_high", "method.clip_high")
    t.skip("epsilon epsilon_high", "with one update on each batch of answers, nothing is clipped")
    t.refuse("generation_batch_size steps_per_generation", "each step samples its own answers")


def _rewards(t: Translation) -> None:
    keys = "reward_model_name_or_path reward_funcs reward_weights"
    models, functions = t.get("reward_model_name_or_path", list, []), t.get("reward_funcs", list, [])
    found = [{"model": t.path(name)} for name in models] + [_reward(t, name) for name in functions]
    weighted = zip(found, _weights(t, "reward_weights", len(found)), strict=True)
    rewards: list[Any] = [each | ({} if weight == 1 else {"weight": weight}) for each, weight in weighted if each]
    if unknown := [name for name, each in zip(models + functions, found, strict=True) if not each]:
        t.refuse("reward_funcs", f"{', '.join(unknown)}: left out; add each to method.rewards as MODULE:FUNCTION")
    if not rewards:
        t.remarks.append("No reward was carried over. Replace exact_match in method.rewards by yours.")
    t.set("method.rewards", rewards or ["exact_match"], keys)


def _reward(t: Translation, name: str) -> dict[str, Any]:
    """Returns our entry for a reward, which is empty if only their script knows the name."""
    module, _, function = name.rpartition(".")
    if module in ("", "trl.rewards") and function in _REWARDS:
        return dict(_REWARDS[function])
    if "/" in name:
        return {"model": t.path(name)}
    if not module:
        return {}
    file = t.path(f"{module}.py")
    return {"name": f"{module}:{function}"} | ({"folder": folder} if (folder := os.path.dirname(file)) else {})  # noqa: PTH120


def _weights(t: Translation, name: str, count: int) -> list[float]:
    try:
        weights = [float(weight) for weight in t.get(name, list, [1] * count)]
    except ValueError:
        weights = []
    if len(weights) != count:
        raise t.error(name, f"{t.keys(name)[0]} must list one number for each of the {count} that it weighs.")
    return weights


def _distill(t: Translation) -> None:
    if teacher := t.get("teacher_model_name_or_path", str):
        t.set("method.teacher", t.path(teacher), "teacher_model_name_or_path")
    else:
        t.settings["method.teacher"] = "NAME-THE-TEACHER"
        t.remarks.append("The file names no teacher, and tunecli runs one itself. Name it in method.teacher.")
    beta = t.get("beta", float, 0)
    divergence = _DIVERGENCES.get(beta, "jsd")
    if beta not in _DIVERGENCES:
        t.refuse("beta", "only 0, 0.5 and 1 have a method.divergence, so jsd is used")
    t.set("method.divergence", divergence, "beta")
    t.copy("temperature", "method.temperature")
    t.copy("lmbda", "method.on_policy")
    if t.settings.get("method.on_policy"):
        t.copy("max_new_tokens" if t.keys("max_new_tokens") else "max_completion_length", "method.max_new_tokens", int)
    t.skip("max_new_tokens max_completion_length", "the student writes no answers")


_OPTIONS = {"dpo": _dpo, "orpo": _orpo, "simpo": _simpo, "kto": _kto, "grpo": _grpo, "distill": _distill}
