"""The generated C and the thread pool under AddressSanitizer and UBSan."""

import shutil
import subprocess
import sys

import pytest

from tests.fault_injection.processes import run_script, start_script, wait_for_output

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("gcc"), reason="preloads gcc's sanitizer runtime"
)
# The compiler, a child process, must run without the sanitizer.
SETUP_CODE = "import os; del os.environ['LD_PRELOAD']"

# The shapes lie on both sides of the sizes of a vector block, a tile's row and a tile.
ALL_KERNELS_SCRIPT = '''
import ml_dtypes
rules = optdsl.loads("""
optimizer elementwise():
    state m = 0
    x = grad / global_norm(grad) + normal()
    if step > 1:
        m += exp(x) + log(x) + sin(x) + tanh(x) + erf(x) + x^param + x % param + round(x)
    param -= m

optimizer axes():
    state rows = 0
    rows += sum(grad, axis = -1)
    param -= rows + amax(grad, axis = 0) + mean(grad)

optimizer matrices():
    x = as_matrix(grad) / norm(grad)
    param -= as_param((x @ x.T + eye(rows(x))) @ x)
""")
vectors = [(), (0,), (1,), (255,), (257,), (16385,), (70001,)]
cases = [
    (rules.elementwise, vectors, ml_dtypes.bfloat16),
    (rules.axes, [(2, 2), (301, 3), (33, 63), (65, 257), (257, 2049), (3, 5, 7)], np.float16),
    (rules.matrices, [(2, 3), (2, 3), (65, 1025)], np.float64),
]
extremes = np.array([0, np.inf, -np.inf, np.nan, 1e38, -1e38, 1e-45, 3e9])
for rule, shapes, dtype in cases:
    optimizer, rng = rule(backend="native"), np.random.default_rng(0)
    params = [np.array(rng.standard_normal(shape), dtype) for shape in shapes]
    for step in range(4):
        grads = [rng.choice(extremes if step == 3 else 9, shape) for shape in shapes]
        with np.errstate(over="ignore"):
            grads = [np.array(grad, dtype, order="CF"[step % 2]) for grad in grads]
        optimizer.update(params, grads[: 2 if step == 0 else None])
'''
INJECTION_SCRIPT = """
from optdsl.backends.native import step
emit_c_source = step.emit_c_source
step.emit_c_source = lambda plan: emit_c_source(plan).replace({!r}, {!r})
check_adam_step(1000, backend="native")
"""


@pytest.fixture(scope="module")
def sanitizer_environment(tmp_path_factory):
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    return {
        "CC": "gcc -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all",
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0",
        "OPTDSL_CACHE_DIR": tmp_path_factory.mktemp("sanitized"),
        "OPTDSL_NUM_THREADS": 3,
    }


def test_kernels_pass_sanitizers(sanitizer_environment):
    assert run_script(ALL_KERNELS_SCRIPT, SETUP_CODE, **sanitizer_environment) == ""


@pytest.mark.parametrize(
    ("original", "replacement", "expected_report"),
    [
        ("lane < width", "lane <= width", "heap-buffer-overflow"),
        ("first_column = tile0 *", "first_column = (INT64_MAX + length0) *", "integer overflow"),
    ],
)
def test_injected_fault_is_detected(original, replacement, expected_report, sanitizer_environment):
    output = wait_for_output(
        process := start_script(
            INJECTION_SCRIPT.format(original, replacement), SETUP_CODE, **sanitizer_environment
        )
    )
    assert process.returncode != 0
    assert expected_report in output
