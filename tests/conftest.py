import gc
import signal

import pytest

from tests import emulator
from tests.support.mlx_jit import precompile_mlx_header

pytest_plugins = ["tests.golden"]


def pytest_addoption(parser):
    parser.addoption(
        "--rule",
        help="in tests/library, test only these comma-separated rules or modules of cases",
    )
    parser.addoption(
        "--backend",
        help="in tests/library, test only these comma-separated backends; the default with --rule"
        " is none",
    )


def pytest_sessionstart():
    # A process that a shell starts in the background ignores SIGINT, which some tests raise.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    precompile_mlx_header()


def pytest_collection_finish():
    # Collection imports large libraries, whose objects every `gc.collect` would otherwise visit.
    gc.freeze()


@pytest.fixture(autouse=True)
def recorder():
    """Records the launches of GPU kernels, and emulates those of a GPU that is absent."""
    with emulator.install_hooks() as recorder:
        yield recorder
