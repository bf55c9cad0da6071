"""Chooses the seed of a rule that samples random numbers."""

import sys

import numpy as np

from optdsl.arrays.lookup import load_adapter
from optdsl.compiler.rule_features import calls_random_builtin
from optdsl.diagnostics.errors import Error
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import Options


def choose_seed(
    hyperparameters: Hyperparameters, options: Options, fallback: int | None = None
) -> int | None:
    """Return the `seed` option or a new seed, or None for a rule that does not sample.

    The result is `fallback` if a transformation has captured the global generator.
    Stochastic rounding alone draws no seed, because data-parallel replicas must round alike.
    """
    if not calls_random_builtin(hyperparameters.definitions.values()):
        return None
    if options.seed is not None:
        return options.seed
    if (seed_bytes := _draw_random_bytes()) is None:
        if fallback is None:
            raise Error(
                f"`{hyperparameters.name}` samples random numbers, so inside a transformation it"
                " needs a `seed`"
            )
        return fallback
    if options.shard is not None:
        # This module imports MLX, which is optional.
        from optdsl.runtime.distributed.collectives import Communicator

        communicator = Communicator(options.shard)
        communicator.check_ranks_match("seed", "choosing the seed")
        seed_bytes = communicator.all_gather_bytes(seed_bytes)[0]
    return int.from_bytes(seed_bytes)


def _draw_random_bytes() -> bytes | None:
    """Use the global generator that the program seeds: MLX's if it is imported, else NumPy's."""
    if not sys.modules.get("mlx.core"):
        return np.random.bytes(8)
    adapter = load_adapter("mlx")
    mx = adapter.module
    # A draw from a traced key would advance the generator in every call of the compiled function.
    if adapter.is_traced([mx.random.state[0]]):
        return None
    values = mx.random.randint(0, 256, (8,), mx.int32)
    return None if adapter.is_traced([values]) else bytes(values.tolist())
