"""Two SGD steps of tunecli equal two steps of plain transformers and peft."""

import pytest

from tests import oracle, tiny

METHODS = ["sft", "dpo", "orpo"]
ALL_FAST = ["chunked head", "packing", "fused layers"]


@pytest.fixture
def compare(train, tmp_path):
    def run(base, method="sft", kind="lora", bits=None, budgets=("auto",), rows=None, peft=None, **keys):
        rows = rows or (tiny.answer_rows(7) if method == "sft" else tiny.pair_rows(7))
        adapter = None
        if kind != "full":
            adapter = oracle.make_adapter(base, tmp_path / "start", bits, use_dora="dora" in kind, **peft or {})
            keys |= {"adapter__from": adapter} | ({"adapter__bits": bits} if bits else {})
        steps, expected = oracle.train(base, rows, method, adapter=adapter, bits=bits)
        for budget in budgets:
            settings = tiny.PLAIN_SGD | keys | {"train__micro_batch_tokens": budget}
            result = train(rows, method, model=base, adapter__type=kind, **settings)
            for line, step in zip(tiny.step_lines(result), steps, strict=True):
                assert (line["loss"], line["grad_norm"]) == pytest.approx(step, rel=1e-4)
            actual = oracle.saved_tensors(result["output"])
            assert oracle.update_error(oracle.saved_tensors(adapter or base), expected, actual) < 1e-4
        return result

    return run


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("kind", "bits"),
    [("lora", None), ("dora", None), ("qlora", 4), ("qlora", 8), ("qdora", 4), ("qdora", 8), ("full", None)],
)
def test_every_method_and_adapter_at_any_micro_batch(compare, model, method, kind, bits):
    assert compare(model, method, kind, bits, budgets=(1, 90, "auto"))["fast_paths"] == ALL_FAST


@pytest.mark.parametrize(("method", "kind"), [("sft", "lora"), ("dpo", "dora"), ("orpo", "full")])
@pytest.mark.parametrize("architecture", [name for name in tiny.ARCHITECTURES if name not in ("llama", "mamba")])
def test_other_architectures(compare, model_of, architecture, method, kind):
    # peft's DoRA can't reach stacked experts.
    peft = {"target_modules": ["q_proj", "v_proj"]} if (architecture, kind) == ("mixtral", "dora") else {}
    result = compare(model_of(architecture), method, kind, peft=peft, train__router_loss=0)  # as in the oracle
    assert result["fast_paths"] == ALL_FAST


def test_recurrent_layers_run_unpacked_with_a_message(compare, model_of):
    notices = tiny.Notices()
    result = compare(model_of("mamba"), peft={"target_modules": ["in_proj", "x_proj"]}, listeners=[notices])
    assert "packing" not in result["fast_paths"]
    assert notices.mention("Packing is off")


@pytest.mark.parametrize("method", METHODS)
def test_the_plain_twin(compare, model, method):
    assert compare(model, method, train__fast=False)["fast_paths"] == []


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "phi"])
def test_an_adapter_on_the_head(compare, model_of, architecture):
    compare(model_of(architecture), peft={"target_modules": ["q_proj", "lm_head"]})


def test_per_module_ranks_and_rank_stabilised_scales(compare, model):
    compare(model, peft={"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 20}})


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("kind", ["lora", "dora", "full"])
def test_activation_checkpointing(compare, model, kind, fast):
    compare(model, "orpo", kind, train__activation_checkpointing=True, train__fast=fast)


def test_a_long_answer_weighs_more_than_a_short_one_however_they_are_batched(compare, model):
    compare(
        model, rows=[{"prompt": "a", "completion": "no"}, {"prompt": "b", "completion": "big " * 50}], budgets=(1, 999)
    )


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("bits", [4, 8])
def test_an_evaluation_first_does_not_spoil_quantised_gradients(compare, model, tmp_path, bits, fast):
    held_out = tiny.write_rows(tmp_path / "held-out.jsonl", tiny.pair_rows(3, seed=1))
    compare(model, "dpo", "qlora", bits, data__eval=held_out, train__eval_every=1, train__fast=fast)


def test_rotary_scaling_that_follows_the_longest_row(compare, tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [6.0] * 8, "original_max_position_embeddings": 32}
    base = tiny.make_model(tmp_path / "base", rope_parameters={"rope_type": "longrope", "factor": 32.0, **factors})
    rows = [{"prompt": "a", "completion": "the cat"}, {"prompt": "b", "completion": "big " * 50}]
    notices = tiny.Notices()
    compare(base, rows=rows, listeners=[notices])
    assert notices.mention("rotary scaling")
