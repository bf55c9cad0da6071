"""mlx-lm is optional, and only `optdsl lora` imports it."""

import subprocess
import sys

SCRIPT = """
import sys
from contextlib import suppress
from optdsl.cli.main import main
with suppress(SystemExit):
    main(["--help"])
assert "mlx_lm" not in sys.modules and "optdsl.cli.lora" not in sys.modules
sys.modules["mlx_lm"] = None
main(["lora", "--train"])
"""


def test_lora_names_missing_extra():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert "  lora " in result.stdout
    assert result.returncode == 1
    assert result.stderr.startswith("error: `optdsl lora` needs mlx-lm")
    assert 'pip install "optdsl[lm]"' in result.stderr
