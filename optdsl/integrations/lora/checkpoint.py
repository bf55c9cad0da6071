"""The files in the adapter directory: mlx-lm's adapters, and one file that resumes the run."""

import fcntl
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from optdsl.cache import write_atomically
from optdsl.diagnostics.errors import Error
from optdsl.integrations.lora.batches import StreamPosition
from optdsl.integrations.lora.ranks import broadcast_file
from optdsl.integrations.lora.upstream import lm_utils, mx
from optdsl.runtime.state.checksums import CHECKSUMS, compute_checksums

CHECKPOINT_FILENAME = "checkpoint.safetensors"
ADAPTER_FILENAME = "adapters.safetensors"
CONFIG_FILENAME = "adapter_config.json"
_FORMAT_KEY, _FORMAT = "optdsl_lora_format", "1"


@dataclass(frozen=True)
class Position:
    """The start of an accumulation window, where no gradient is pending.

    The weights and the optimizer's state are constant within a window. So a run that stops inside
    one resumes from its start, and computes the same gradients again.
    """

    iteration: int
    stream: StreamPosition
    random_seed: int
    """The argument of `mx.random.seed` that restores MLX's generator."""
    token_count: int


@dataclass
class LossHistory:
    """Losses by the number of iterations that were complete at their report."""

    training: dict[int, float] = field(default_factory=dict)
    validation: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    settings: dict[str, Any]
    fingerprints: dict[str, str]
    position: Position
    history: LossHistory
    weights: dict[str, Any]
    optimizer_state: dict[str, Any]


def save_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    """Write one file, so that the weights, the state and the position are replaced together."""
    record = {
        "settings": checkpoint.settings,
        "fingerprints": checkpoint.fingerprints,
        "position": asdict(checkpoint.position),
        "history": vars(checkpoint.history),
    }
    # The record is an array, so that it has a checksum and no limit on its size.
    compressed = zlib.compress(json.dumps(record, default=np.ndarray.tolist).encode(), 1)
    arrays = {
        "record": mx.array(np.frombuffer(compressed, np.uint8)),
        **{f"weights/{name}": x for name, x in checkpoint.weights.items()},
        **{f"optimizer/{name}": mx.array(x) for name, x in checkpoint.optimizer_state.items()},
    }
    arrays[CHECKSUMS] = mx.array(compute_checksums(arrays))
    _save_arrays(directory / CHECKPOINT_FILENAME, arrays, {_FORMAT_KEY: _FORMAT})


def load_checkpoint(directory: Path) -> Checkpoint:
    """Return rank 0's checkpoint, on every rank."""
    path = directory / CHECKPOINT_FILENAME
    with broadcast_file(path) as local_path:
        arrays, metadata = load_arrays(local_path)
    if (file_format := metadata.get(_FORMAT_KEY)) != _FORMAT:
        raise Error(
            f"`{path}` has the checkpoint format {file_format}; this release of `optdsl lora`"
            f" reads format {_FORMAT}"
        )
    checksums = np.asarray(arrays.pop(CHECKSUMS, ()))
    if not np.array_equal(checksums, compute_checksums(arrays)):
        raise Error(f"`{path}` is corrupt: its contents differ from its checksums")
    record = json.loads(zlib.decompress(bytes(arrays["record"])))
    stream = record["position"].pop("stream")
    stream = {key: tuple(x) if isinstance(x, list) else x for key, x in stream.items()}
    history = {
        name: {int(iteration): loss for iteration, loss in losses.items()}
        for name, losses in record["history"].items()
    }
    return Checkpoint(
        record["settings"],
        record["fingerprints"],
        Position(stream=StreamPosition(**stream), **record["position"]),
        LossHistory(**history),
        _select_section(arrays, "weights/"),
        _select_section(arrays, "optimizer/"),
    )


def load_arrays(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Read a safetensors file completely, so that it may be replaced afterwards."""
    try:
        arrays, metadata = mx.load(str(path), format="safetensors", return_metadata=True)
        mx.eval(arrays)
    except (RuntimeError, ValueError) as error:
        raise Error(f"cannot read `{path}` as a complete safetensors file: {error}") from None
    return arrays, metadata


def save_adapters(
    directory: Path, weights: Mapping[str, Any], config: Mapping[str, Any], iteration: int | None
) -> None:
    """Write the files that mlx-lm loads. With `iteration`, also keep a numbered copy."""
    if iteration is not None:
        _save_arrays(directory / f"{iteration:07d}_{ADAPTER_FILENAME}", weights)
    _save_arrays(directory / ADAPTER_FILENAME, weights)
    with _replace_file(directory / CONFIG_FILENAME) as temporary_path:
        lm_utils.save_config(dict(config), temporary_path)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, check that it is writable, and exclude other runs from it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(directory, os.O_RDONLY)
    except OSError as error:
        raise Error(f"cannot create the directory `adapter_path`: {error}") from None
    try:
        if not os.access(directory, os.W_OK):
            raise Error(f"`adapter_path` is `{directory}`, which is not writable")
        # Some network file systems have no locks.
        with suppress(OSError):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Error(
                    f"another run is training in `{directory}`; choose another --adapter-path"
                ) from None
        yield
    finally:
        os.close(descriptor)


def _select_section(arrays: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def _save_arrays(
    path: Path, arrays: Mapping[str, Any], metadata: Mapping[str, str] | None = None
) -> None:
    # Given a path, MLX would append a suffix to the temporary name.
    with _replace_file(path) as temporary_path, temporary_path.open("wb") as file:
        mx.save_safetensors(file, dict(arrays), dict(metadata or {}))


@contextmanager
def _replace_file(path: Path) -> Iterator[Path]:
    try:
        with write_atomically(path.resolve(), sync=True, keep_mode=True) as temporary_path:
            yield temporary_path
    except (OSError, RuntimeError) as error:
        raise Error(f"cannot write `{path}`: {error}") from None
