"""mlx-lm's sequence of training batches, with a position that can be saved and restored."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np

from optdsl.integrations.lora.datasets import TokenizedDataset
from optdsl.integrations.lora.upstream import lm_trainer, mx

type Batch = tuple[Any, Any]
"""The tokens, and each sequence's range of targets."""


@dataclass(frozen=True)
class StreamPosition:
    """mlx-lm shuffles with NumPy's global generator, from which validation draws too."""

    batch_index: int
    """The number of batches taken from the current epoch."""
    epoch_generator_state: Any
    generator_state: Any


class BatchStream:
    def __init__(self, dataset: TokenizedDataset, settings: SimpleNamespace) -> None:
        self._dataset, self._settings = dataset, settings
        np.random.seed(settings.seed)
        self._start_epoch()

    def take_batch(self) -> Batch:
        if (batch := next(self._batches, None)) is None:
            self._start_epoch()
            batch = next(self._batches)
        self._batch_index += 1
        return batch

    def get_position(self) -> StreamPosition:
        return StreamPosition(self._batch_index, self._epoch_generator_state, np.random.get_state())

    def restore_position(self, position: StreamPosition) -> None:
        np.random.set_state(position.epoch_generator_state)
        self._start_epoch()
        self._dataset.is_skipping = True
        self._batch_index = sum(1 for _ in islice(self._batches, position.batch_index))
        self._dataset.is_skipping = False
        np.random.set_state(position.generator_state)

    def _start_epoch(self) -> None:
        """The iterator draws the epoch's permutation when its first batch is taken."""
        self._batch_index, self._epoch_generator_state = 0, np.random.get_state()
        self._batches: Iterator[Batch] = lm_trainer.iterate_batches(
            self._dataset,
            self._settings.batch_size,
            self._settings.max_seq_length,
            comm_group=mx.distributed.init(),
        )
