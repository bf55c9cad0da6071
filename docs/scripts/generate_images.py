"""Runs the commands of docs/tutorial.md, and saves the plots that they draw in docs/images.

Run it as `python docs/scripts/generate_images.py`.
"""

import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

TUTORIAL_PATH = Path(__file__).parents[1] / "tutorial.md"
_CODE_BLOCK = re.compile(r"(?:`(\S+)`:\n\n)?^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def read_code_blocks() -> list[tuple[str, str, str]]:
    """Return each block's filename, language and text.

    The filename is the one that the preceding sentence ends with, or "" if there is none.
    """
    return _CODE_BLOCK.findall(TUTORIAL_PATH.read_text(encoding="utf-8"))


def split_commands(text: str) -> list[list[str]]:
    return [shlex.split(line) for line in text.replace("\\\n", "").splitlines()]


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        for filename, language, text in read_code_blocks():
            if filename and language in ("opt", "python"):
                Path(directory, filename).write_text(text, encoding="utf-8")
            elif language == "sh":
                for command in split_commands(text):
                    subprocess.run([sys.executable, "-m", *command], cwd=directory, check=True)
        for path in Path(directory).glob("*.png"):
            # A palette reduces the file to a third of its size.
            with Image.open(path) as image:
                indexed = image.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=1)
            indexed.save(TUTORIAL_PATH.with_name("images") / path.name, optimize=True)


if __name__ == "__main__":
    main()
