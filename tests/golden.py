"""A pytest plugin that compares text with the files under `tests/golden/`."""

from collections.abc import Callable
from pathlib import Path

import pytest

GOLDEN_DIRECTORY = Path(__file__).with_name("golden")

GoldenCheck = Callable[[str, str], None]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--update-golden", action="store_true", help="rewrite the golden files")


@pytest.fixture
def golden(request: pytest.FixtureRequest) -> GoldenCheck:
    """`golden("directory/name.txt", text)` fails if that file differs or is missing."""

    def check_golden_file(name: str, text: str) -> None:
        path = GOLDEN_DIRECTORY / name
        if request.config.getoption("--update-golden"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        if not path.exists():
            pytest.fail(f"{path} is missing; run pytest --update-golden and review it")
        assert text == path.read_text(encoding="utf-8"), "pytest --update-golden accepts the change"

    return check_golden_file
