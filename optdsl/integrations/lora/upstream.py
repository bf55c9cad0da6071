"""The modules of mlx-lm and MLX that this package calls, as `Any`.

They lack the annotations that strict mypy needs, and mlx-lm is optional.
"""

from importlib import import_module
from typing import Any

from optdsl.arrays.lookup import load_adapter
from optdsl.diagnostics.errors import Error


def _import_optional(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise Error(
            f"`optdsl lora` needs mlx-lm, which cannot be imported ({error}); install the `lm`"
            ' extra, as in: pip install "optdsl[lm]"'
        ) from None


mx: Any = load_adapter("mlx").module
nn: Any = import_module("mlx.nn")
trees: Any = import_module("mlx.utils")
lm_command = _import_optional("mlx_lm.lora")
lm_utils = _import_optional("mlx_lm.utils")
lm_callbacks = _import_optional("mlx_lm.tuner.callbacks")
lm_datasets = _import_optional("mlx_lm.tuner.datasets")
lm_trainer = _import_optional("mlx_lm.tuner.trainer")
lm_tuner = _import_optional("mlx_lm.tuner.utils")
yaml = _import_optional("yaml")
