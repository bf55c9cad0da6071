"""`mlx.nn` as `Any`: its re-exports and methods lack the annotations that strict mypy needs."""

from typing import TYPE_CHECKING, Any

import mlx.nn

nn: Any = mlx.nn

if TYPE_CHECKING:

    class Module: ...

else:
    Module = nn.Module
