"""Variables of GPU kernels, in which a counter is encoded to fit a table of floats."""

from optdsl.backends.c_family.operators import VariableTable
from optdsl.ir.nodes import Node
from optdsl.ir.ops import Op


class GpuVariableTable(VariableTable):
    def format_operand(self, operand: Node, type_code: str) -> str:
        if operand.op is not Op.COUNT:
            return self[operand]
        return f"{'od_decode_count' if type_code == 'c' else 'od_count_to_float'}({self[operand]})"
