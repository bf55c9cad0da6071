"""A broken kernel cache or C compiler gives either correct results or a clear error."""

import errno
import shutil
from pathlib import Path

import numpy as np
import pytest

import optdsl
from optdsl.backends.native import toolchain
from tests.fault_injection.processes import run_script, start_script, wait_for_output

NATIVE_SCRIPT = "print(check_adam_step(backend='native'))"
CONSTANT_SOURCE = "int get_constant(void) { return 42; }"


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTDSL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compile_and_call():
    toolchain._load_library.cache_clear()
    return toolchain.compile_libraries([CONSTANT_SOURCE])[0].get_constant()


def test_corrupt_cache_files_are_rebuilt(cache_directory):
    run_script(NATIVE_SCRIPT)
    files = [path for path in cache_directory.rglob("*") if path.is_file()]
    libraries = [path for path in files if path.suffix == ".so"]
    assert len(libraries) == 2
    for path in files:
        content = path.read_bytes()
        half = content[: len(content) // 2]
        path.write_bytes(half.ljust(len(content), b"\xcc") if path == libraries[0] else half)
    assert run_script(NATIVE_SCRIPT) == "native\n"
    assert run_script("import subprocess; subprocess.run = None\n" + NATIVE_SCRIPT) == "native\n"


@pytest.mark.parametrize("relative_path", ["file/cache", "file", "n" * 300])
def test_invalid_cache_directory_still_compiles(relative_path, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OPTDSL_CACHE_DIR", str(tmp_path / relative_path))
    assert compile_and_call() == 42


@pytest.mark.parametrize("error_number", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_failed_cache_write_leaves_no_file(error_number, cache_directory, monkeypatch):
    write_bytes = Path.write_bytes

    def write_half(path, content):
        write_bytes(path, content[: len(content) // 2])
        raise OSError(error_number, "injected")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert compile_and_call() == 42
    assert [path for path in cache_directory.rglob("*") if path.is_file()] == []


def test_missing_temporary_directory_raises_error(cache_directory, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(cache_directory / "missing"))
    with pytest.raises(optdsl.Error, match="could not be built"):
        compile_and_call()


def test_shared_cache_has_separate_kernels_per_processor(cache_directory, monkeypatch):
    for flags in ("sse2", "sse2 avx512f", "sse2"):
        monkeypatch.setattr(toolchain, "_identify_processor", lambda flags=flags: flags)
        assert compile_and_call() == 42
    assert len({path.parent for path in cache_directory.rglob("*.so")}) == 2


def test_processor_is_identified_by_features_or_hostname(monkeypatch, tmp_path):
    monkeypatch.setattr(toolchain, "_CPU_INFO", info := tmp_path / "cpuinfo")

    def identify_processor(flags, speed):
        info.write_text(f"model name\t: Ré\ncpu MHz\t: {speed}\nflags\t: {flags}\n", "utf-8")
        return toolchain._identify_processor.__wrapped__()

    assert (
        identify_processor("sse2", 1)
        == identify_processor("sse2", 2)
        != identify_processor("sse2 avx", 1)
    )
    info.unlink()
    monkeypatch.setattr("platform.node", lambda: "this-host")
    assert "this-host" in toolchain._identify_processor.__wrapped__()


def test_concurrent_processes_compile_into_one_cache(cache_directory):
    processes = [start_script(NATIVE_SCRIPT) for _ in range(8)]
    assert [wait_for_output(process) for process in processes] == ["native\n"] * 8
    assert {path.suffix for path in cache_directory.glob("native/*/*")} == {".so"}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("no-such-compiler", "`no-such-compiler`, which was not found"),
        ("false", "failed with status 1"),
        ("true", "could not be built"),
        ("cc --no-such-flag", "no-such-flag"),
        ("cc -c", "could not be built"),
        ("cc 'open", "CC"),
    ],
)
def test_explicit_backend_raises_if_compiler_fails(command, message, cache_directory, monkeypatch):
    monkeypatch.setenv("CC", command)
    optimizer, param = optdsl.std.adam(backend="native"), np.zeros(3, np.float32)
    with pytest.raises(optdsl.Error, match=message):
        optimizer.update(param, np.ones(3, np.float32))
    assert not param.any()
    assert optimizer.state == {}


@pytest.mark.parametrize("environment", [{"CC": shutil.which("false")}, {"CC": "", "PATH": ""}])
def test_auto_falls_back_to_array_backends_and_warns_once(environment, cache_directory):
    script = """
import mlx.core as mx
print(check_adam_step(), check_adam_step(size=(2, 3)))
mx.set_default_device(mx.cpu)
optimizer = std.sgd(0.5)
print(optimizer.apply_gradients(mx.ones(1), mx.ones(1)).item(), optimizer.last_backend)
"""
    output = run_script(script, **environment)
    assert output.count("OptdslWarning") == 1
    assert "numpy numpy\n0.5 mlx\n" in output
