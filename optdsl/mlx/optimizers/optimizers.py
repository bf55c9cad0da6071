"""Subclasses of MLX's optimizers. Each maps its attributes to the arguments of a rule.

The constructors, their checks and the per-parameter methods are inherited from MLX.
"""

from typing import Any, ClassVar

import mlx.optimizers as mlx_optimizers
from mlx.optimizers import MultiOptimizer, Optimizer

from optdsl.mlx.optimizers.clipping import clip_grad_norm
from optdsl.mlx.optimizers.fused_optimizer import FusedOptimizer

__all__ = [
    "SGD",
    "AdaDelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "MultiOptimizer",
    "Muon",
    "Optimizer",
    "RMSprop",
    "clip_grad_norm",
]


class SGD(FusedOptimizer, mlx_optimizers.SGD):
    """`mlx.optimizers.SGD` on fused kernels."""

    _mlx_class, _rule_name = mlx_optimizers.SGD, "mlx_sgd"

    def _get_arguments(self) -> dict[str, Any]:
        return self._read_attributes("momentum", "weight_decay", "dampening", "nesterov")


class RMSprop(FusedOptimizer, mlx_optimizers.RMSprop):
    """`mlx.optimizers.RMSprop` on fused kernels."""

    _mlx_class, _rule_name = mlx_optimizers.RMSprop, "mlx_rmsprop"

    def _get_arguments(self) -> dict[str, Any]:
        return self._read_attributes("alpha", "eps")


class Adagrad(FusedOptimizer, mlx_optimizers.Adagrad):
    """`mlx.optimizers.Adagrad` on fused kernels."""

    _mlx_class, _rule_name = mlx_optimizers.Adagrad, "mlx_adagrad"

    def _get_arguments(self) -> dict[str, Any]:
        return self._read_attributes("eps")


class AdaDelta(FusedOptimizer, mlx_optimizers.AdaDelta):
    """`mlx.optimizers.AdaDelta` on fused kernels."""

    _mlx_class, _rule_name = mlx_optimizers.AdaDelta, "mlx_adadelta"

    def _get_arguments(self) -> dict[str, Any]:
        return self._read_attributes("rho", "eps")


class Adam(FusedOptimizer, mlx_optimizers.Adam):
    """`mlx.optimizers.Adam` on fused kernels."""

    _mlx_class: ClassVar[type] = mlx_optimizers.Adam
    _rule_name = "mlx_adam"

    def _get_arguments(self) -> dict[str, Any]:
        return _split_pair("beta", self.betas) | self._read_attributes("eps", "bias_correction")


class AdamW(Adam, mlx_optimizers.AdamW):
    """`mlx.optimizers.AdamW` on fused kernels."""

    _mlx_class = mlx_optimizers.AdamW

    def _get_arguments(self) -> dict[str, Any]:
        return super()._get_arguments() | self._read_attributes("weight_decay")


class Adamax(Adam, mlx_optimizers.Adamax):
    """`mlx.optimizers.Adamax` on fused kernels."""

    _mlx_class, _rule_name = mlx_optimizers.Adamax, "mlx_adamax"

    def _get_arguments(self) -> dict[str, Any]:
        return _split_pair("beta", self.betas) | self._read_attributes("eps")


class Lion(FusedOptimizer, mlx_optimizers.Lion):
    """`mlx.optimizers.Lion` on fused kernels."""

    _mlx_class, _rule_name = mlx_optimizers.Lion, "mlx_lion"

    def _get_arguments(self) -> dict[str, Any]:
        return _split_pair("beta", self.betas) | self._read_attributes("weight_decay")


class Adafactor(FusedOptimizer, mlx_optimizers.Adafactor):
    """`mlx.optimizers.Adafactor` on fused kernels."""

    _mlx_class, _rule_name = mlx_optimizers.Adafactor, "mlx_adafactor"

    def _get_arguments(self) -> dict[str, Any]:
        return {
            **_split_pair("eps", self.eps),
            **self._read_attributes("clip_threshold", "decay_rate", "weight_decay"),
            **self._read_attributes("scale_parameter", "relative_step", "warmup_init"),
            "beta_1": 0 if self.beta_1 is None else self.beta_1,
            "has_first_moment": self.beta_1 is not None,
        }

    def _get_rate(self) -> Any:
        # With `relative_step`, the state may have no learning rate.
        return self.state.get("learning_rate", 0.0) if self.relative_step else self.learning_rate


class Muon(FusedOptimizer, mlx_optimizers.Muon):
    """`mlx.optimizers.Muon` on fused kernels."""

    _mlx_class, _rule_name = mlx_optimizers.Muon, "mlx_muon"

    def _get_arguments(self) -> dict[str, Any]:
        return self._read_attributes("momentum", "weight_decay", "nesterov", "ns_steps")


def _split_pair(name: str, pair: Any) -> dict[str, Any]:
    first, second = pair
    return {f"{name}1": first, f"{name}2": second}
