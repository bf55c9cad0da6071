"""The values that pass from one substep of an update to later ones."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from optdsl.arrays.protocol import Array
from optdsl.backends.base import Operands, ParameterGroup
from optdsl.ir.labels import REGISTER_PREFIX
from optdsl.ir.ops import Op


class Registers:
    """Each mapping has leaf keys. With sharding, carried values exist only on their own rank."""

    def __init__(self) -> None:
        self.tensors: dict[str, dict[str, Array]] = {}
        """By parameter name."""
        self.vectors: dict[str, Array] = {}
        """Indexed by slot, like scalar states."""
        self.losses: dict[str, Any] = {}

    def list_arrays(self) -> list[Any]:
        return [self.tensors, self.vectors, self.losses]

    def list_tensors(self, names: Sequence[str]) -> Mapping[str, list[Array]]:
        return {key: list(map(arrays.get, names)) for key, arrays in self.tensors.items()}

    def read_vectors(self) -> dict[str, list[float]]:
        return {key: vector.tolist() for key, vector in self.vectors.items()}

    def convert_losses(self, convert_scalar: Callable[[Any, str], Any]) -> dict[str, Any]:
        return {key: convert_scalar(x, "the closure's loss") for key, x in self.losses.items()}

    def store_results(self, groups: Sequence[ParameterGroup], operands: Operands) -> None:
        for group, tensors in zip(groups, operands.tensors, strict=True):
            for leaf in filter(lambda leaf: leaf.label, group.write_only_nodes):
                arrays = self.tensors.setdefault(f"{Op.INPUT}:{leaf.label}", {})
                arrays.update(zip(group.names, tensors[leaf.key], strict=True))
        self.vectors |= {key: x for key, x in operands.scalars.items() if is_register_key(key)}

    def release_registers(self, live_keys: Collection[str] = ()) -> None:
        for values in (self.tensors, self.vectors, self.losses):
            for key in values.keys() - live_keys:
                del values[key]


def is_register_key(key: str) -> bool:
    return key.partition(":")[2].startswith(REGISTER_PREFIX)
