"""Building the native kernels, and doing without them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hatchling.builders.wheel import WheelBuilder

from tests import tiny
from tunecli.kernels.cpu.build import TARGETS, Target, file_name
from tunecli.kernels.cpu.check import checked_ops
from tunecli.kernels.cpu.library import targets, usable_instructions
from tunecli.kernels.cpu.ops import NativeOps

pytestmark = [
    pytest.mark.skipif(not targets(torch.float32, usable_instructions()), reason="needs Linux and AVX2"),
    pytest.mark.needs("a C++ compiler", bool(tiny.COMPILER)),
]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNECLI_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


def test_they_are_built_once_and_need_no_compiler_after_that(train, cache, monkeypatch):
    assert train()["native_kernels"]
    monkeypatch.setenv("CXX", "false")
    assert train()["native_kernels"]
    assert not train(train__fast=False)["native_kernels"]


@pytest.mark.parametrize(
    ("variable", "value", "advice"),
    [
        ("PATH", "", "Install g++"),
        ("CXX", "no-such-compiler", "Correct or unset it"),
        ("CXX", f"{tiny.COMPILER} -include no-such-header", "no-such-header"),
        ("CXX", f"{tiny.COMPILER} -include math.h -Dsqrtf=cbrtf", "differ from torch's"),
    ],
)
def test_without_a_sound_compiler_training_gives_the_same_and_says_why(
    train, tmp_path, monkeypatch, variable, value, advice
):
    native, notices = train(), tiny.Notices()
    monkeypatch.setenv("TUNECLI_CACHE", str(tmp_path / "empty"))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, value)
    run = train(listeners=[notices])
    assert notices.mention(advice)
    assert (run["native_kernels"], run["fast_paths"]) == (False, native["fast_paths"])
    for ours, theirs in zip(tiny.step_lines(run), tiny.step_lines(native), strict=True):
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)


def test_a_truncated_library_is_built_again(cache, tmp_path):
    checked_ops(torch.float32, tmp_path / "whole", pytest.fail)
    (whole,) = (tmp_path / "whole").iterdir()
    cache.mkdir(parents=True)
    (cache / whole.name).write_bytes(whole.read_bytes()[:5000])
    assert isinstance(checked_ops(torch.float32, cache, pytest.fail), NativeOps)
    assert (cache / whole.name).stat().st_size == whole.stat().st_size


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    assert isinstance(checked_ops(torch.float32, tmp_path / "file" / "kernels", pytest.fail), NativeOps)


@pytest.mark.skipif(len(targets(torch.float32, usable_instructions())) < 2, reason="needs AVX-512")
def test_a_toolchain_without_the_newest_instructions_builds_older_ones(cache, monkeypatch):
    monkeypatch.setenv("CXX", f"""sh -c 'case "$*" in *avx512*) exit 1;; esac; exec {tiny.COMPILER} "$@"' compiler""")
    said = []
    assert isinstance(checked_ops(torch.bfloat16, cache, said.append), NativeOps)
    assert len(said) == 1 and "fastest native CPU kernels are off" in said[0]


@pytest.mark.parametrize("default", [torch.bfloat16, torch.float64])
def test_a_programs_default_type_does_not_reach_the_kernels(train, default):
    torch.set_default_dtype(default)
    try:
        assert train()["native_kernels"]
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.slow
def test_a_wheel_has_every_build_and_trains_without_a_compiler(model, tmp_path):
    (wheel,) = WheelBuilder(str(Path(__file__).parents[2])).build(directory=str(tmp_path), versions=["standard"])
    assert wheel.endswith("py3-none-linux_x86_64.whl")
    shutil.unpack_archive(wheel, site := tmp_path / "site", "zip")
    built = {target: (site / "tunecli/kernels/cpu/prebuilt" / file_name(target)).read_bytes() for target in TARGETS}
    assert bytes.fromhex("c4e24a5cc4") in built[TARGETS[0]]  # what `_tile_dpbf16ps(0, 4, 6)` becomes

    tiny.write_rows(rows := tmp_path / "rows.jsonl", tiny.answer_rows(4))
    config = {"model": str(model), "data": {"train": str(rows)}, "train": {"precision": "int8"}, "output": "run"}
    code = f"import tunecli; print(tunecli.__file__, tunecli.train({config}, quiet=True)['native_kernels'])"
    bare = os.environ | {"PYTHONPATH": str(site), "CXX": "no-such-compiler", "TUNECLI_CACHE": str(tmp_path / "cache")}
    shown = subprocess.check_output([sys.executable, "-c", code], env=bare, cwd=tmp_path, text=True)
    assert shown.split() == [str(site / "tunecli" / "__init__.py"), "True"]


def test_a_wheel_builds_without_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (wheel,) = WheelBuilder(str(Path(__file__).parents[2])).build(directory=str(tmp_path), versions=["standard"])
    assert wheel.endswith("py3-none-any.whl")


def test_no_build_is_chosen_that_the_machine_cannot_run(monkeypatch):
    avx2 = {"avx2": True, "fma3": True}
    avx512 = avx2 | {f"avx512_{name}": True for name in ("f", "bw", "dq", "vl")}
    assert targets(torch.bfloat16, avx2 | {"avx512_f": True}) == [Target("bf16", False, "fp32")]
    assert targets(torch.bfloat16, avx512)[0] == Target("bf16", True, "fp32")
    assert targets(torch.float32, avx512 | {"avx512_bf16": True})[0].multiplier == "fp32"
    assert [each.has_vnni for each in targets(torch.float32, avx2 | {"avx_vnni": True})] == [True, False]
    assert not any(each.has_vnni for each in targets(torch.float32, avx2 | {"avx512_vnni": True}))
    assert targets(torch.float32, avx512 | {"avx512_vnni": True})[0] == Target("fp32", True, "fp32", True)
    assert targets(torch.float32, {"neon": True}) == targets(torch.float16, avx512) == []
    monkeypatch.setattr(sys, "platform", "darwin")
    assert targets(torch.float32, avx512) == []


@pytest.mark.parametrize(("limit", "expected"), [("avx2", "[False]"), ("default", "[]")])
def test_the_kernels_keep_to_the_instructions_that_torch_is_held_to(limit, expected):
    code = (
        "import torch; from tunecli.kernels.cpu.library import targets, usable_instructions;"
        "print([target.has_avx512 for target in targets(torch.bfloat16, usable_instructions())])"
    )
    held = os.environ | {"ATEN_CPU_CAPABILITY": limit}
    assert subprocess.check_output([sys.executable, "-c", code], env=held, text=True).strip() == expected
