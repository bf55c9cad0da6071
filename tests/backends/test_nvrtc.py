"""NVRTC compiles CUDA kernels, and the disk cache stores the machine code."""

import re
import sys

import pytest

import optdsl
from optdsl import std
from optdsl.backends.gpu import nvrtc
from optdsl.backends.gpu.nvrtc import build_cubin
from optdsl.ir.storage_format import INT4_SIGNED, INT8
from optdsl.ir.types import DType
from tests.emulator.cuda_compiler import preload_nvrtc
from tests.support.programs import emit_optimizer_source

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")

SOURCE = 'extern "C" __global__ void optdsl(float* out) { out[0] = out[1] * out[2] + out[3]; }'


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    preload_nvrtc()
    monkeypatch.setenv("OPTDSL_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize("architecture", ["sm_75", "sm_120"])
def test_emitted_kernels_compile_for_old_and_new_gpus(architecture):
    text = emit_optimizer_source(
        std.clipped(std.lion()), "cuda", dtype=DType.FLOAT16, state_dtype=INT8
    )
    kernels = re.split(r"(?m)^// Kernel \d+,.*\n", text)[1:]
    assert len(kernels) == 4
    assert all(build_cubin(kernel, architecture).startswith(b"\x7fELF") for kernel in kernels)


def test_4_bit_kernels_compile():
    text = emit_optimizer_source(std.adadelta(), "cuda", state_dtype=INT4_SIGNED)
    kernel = re.split(r"(?m)^// Kernel \d+,.*\n", text)[-1]
    assert "od_store_int4" in kernel and build_cubin(kernel, "sm_90").startswith(b"\x7fELF")


def test_cached_cubin_is_not_compiled_again(monkeypatch):
    cubin = build_cubin(SOURCE, "sm_90")
    assert build_cubin(SOURCE, "sm_80") != cubin
    monkeypatch.delattr(nvrtc, "_compile_source")
    assert build_cubin(SOURCE, "sm_90") == cubin


def test_corrupt_cubin_is_compiled_again(tmp_path):
    cubin = build_cubin(SOURCE, "sm_90")
    (path,) = tmp_path.rglob("*.cubin")
    path.write_bytes(cubin[:100])
    assert build_cubin(SOURCE, "sm_90") == path.read_bytes() == cubin


def test_unwritable_cache_still_compiles(tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert build_cubin(SOURCE, "sm_90").startswith(b"\x7fELF")


def test_compile_error_has_the_log():
    with pytest.raises(optdsl.Error, match=r'NVRTC failed.*identifier "missing" is undefined'):
        build_cubin(SOURCE.replace("out[3]", "missing"), "sm_90")
