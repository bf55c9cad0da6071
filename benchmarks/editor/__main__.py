"""Times `optdsl lsp` through a client, while a line is typed into a file of library rules.

    python -m benchmarks.editor

Each request follows a keystroke. The exit status is 1 if a 95th percentile misses the target.
"""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from lsprotocol import types
from pygls.exceptions import JsonRpcException

from benchmarks.editor.client import EditorClient
from optdsl.editor.lsp.hover import PENDING_NOTE
from optdsl.frontend.semantic.modules import LIBRARY_DIRECTORY

TARGET_SECONDS = 0.1
LINE_COUNT = 200
KEYSTROKE_SECONDS = 0.08
"""The pause between keystrokes, in which the server starts its background work."""
EDITED_RULE = """
optimizer edited(lr = 1e-3, beta = 0.9):
    state average = 0
    average = lerp(grad, average, beta)
    {}
    muon_adamw(lr)
"""
TYPED_LINE = "grad = average / (rms(average, axis = -1) + 1e-8)"


def build_template() -> str:
    """Return at least `LINE_COUNT` lines of matrix optimizers, the library's slowest to lower."""
    text = ""
    for path in sorted((LIBRARY_DIRECTORY / "optimizers" / "orthogonal").glob("*.opt")):
        if text.count("\n") < LINE_COUNT:
            text += path.read_text(encoding="utf-8") + "\n"
    return text.replace("{", "{{").replace("}", "}}") + EDITED_RULE


def main() -> int:
    template, seconds = build_template(), defaultdict[str, list[float]](list)
    pending_count = 0
    with tempfile.TemporaryDirectory() as directory:
        client, uri = EditorClient(Path(directory)), Path(directory, "rules.opt").as_uri()

        def time_call(label: str, function: Callable[[], object]) -> object:
            start = time.perf_counter()
            try:
                return function()
            except JsonRpcException:  # A rename is refused while the line does not parse.
                return None
            finally:
                seconds[label].append(time.perf_counter() - start)

        request = partial(client.request_at, uri=uri, marker="lerp(grad, |average")
        requests = {
            "hover": partial(request, types.TEXT_DOCUMENT_HOVER),
            "completion": partial(request, types.TEXT_DOCUMENT_COMPLETION),
            "definition": partial(request, types.TEXT_DOCUMENT_DEFINITION),
            "rename": partial(request, types.TEXT_DOCUMENT_RENAME, new_name="renamed"),
            "formatting": partial(client.request_formatting, uri),
        }
        if diagnostics := time_call("open", partial(client.set_text, uri, template.format(""))):
            raise RuntimeError(f"the benchmark's file has diagnostics: {diagnostics}")
        for length in range(1, len(TYPED_LINE) + 1):
            time.sleep(KEYSTROKE_SECONDS)
            text = template.format(TYPED_LINE[:length])
            time_call("diagnostics", partial(client.set_text, uri, text))
            for label, function in requests.items():
                result = time_call(label, function)
                pending_count += label == "hover" and PENDING_NOTE in str(result)
        client.stop_server()
    print(f"{template.count('\n')} lines; {pending_count} hovers were answered without a shape")
    print(
        "| Response | Median, ms | 95th percentile, ms | Maximum, ms | 95th percentile / target |"
    )
    print("|---|---|---|---|---|")
    ratios = []
    for label, samples in seconds.items():
        percentile = sorted(samples)[int(0.95 * len(samples))]
        figures = (statistics.median(samples), percentile, max(samples))
        ratios.append(percentile / TARGET_SECONDS)
        print(f"| {label} | {' | '.join(f'{1000 * x:.0f}' for x in figures)} | {ratios[-1]:.2f} |")
    return int(max(ratios) > 1)


if __name__ == "__main__":
    sys.exit(main())
