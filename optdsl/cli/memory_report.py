"""Prints the memory table of `optdsl explain --model`."""

from collections.abc import Sequence

from optdsl.cli import output
from optdsl.inspection.memory import MemoryEstimate

_UNITS = (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3))


def print_memory_report(estimate: MemoryEstimate, notes: Sequence[str]) -> None:
    for note in notes:
        output.print_line(f"note: {note}")
    weights, gradients = map(_format_size, (estimate.weight_bytes, estimate.gradient_bytes))
    output.print_line(f"the weights take {weights}, and all gradients {gradients}\n")
    header = ["state_dtype", "state", "bytes per weight", "update", "minimize"]
    header += [f"{shards.ranks} ranks" for shards in estimate.choices[0].sharded]
    rows = [
        [
            choice.state_dtype,
            _format_size(choice.state_bytes),
            f"{choice.state_bytes / estimate.elements:.2f}",
            *map(_format_size, (choice.update_bytes, choice.minimize_bytes)),
            *(_format_size(shards.total_bytes) for shards in choice.sharded),
        ]
        for choice in estimate.choices
    ]
    output.print_table([header, *rows], right_aligned=range(1, len(header)))
    output.print_line(
        "\nFrom `update` on, each column is one machine's weights, gradients and state. With"
        " `shard`, it includes the buffers that gather the new weights. Activations and the"
        " rule's temporaries are not included."
    )


def _format_size(byte_count: int) -> str:
    for unit, size in _UNITS:
        if byte_count >= size:
            return f"{byte_count / size:.{1 if byte_count >= 10 * size else 2}f} {unit}"
    return f"{byte_count} B"
