"""The synchronized layers."""

from abc import ABCMeta
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from syncnorm._compat import BUFFERS, PARAMETERS, BatchNormBase, NormBase, never_compile_alone
from syncnorm.batchnorm.activations import checked_activation
from syncnorm.batchnorm.folding import add_fuser_methods
from syncnorm.batchnorm.function import batch_norm
from syncnorm.batchnorm.member import Member
from syncnorm.migration import upgrade_layer


class Extras(NamedTuple):
    """The settings that torch's layer lacks."""

    activation: str | None = None
    negative_slope: float = 0.01
    use_global_stats: bool | None = None
    unbiased_running_var: bool = True

    def in_effect(self) -> dict[str, Any]:
        """Those that make the layer differ from torch's."""
        extras = self._asdict() | ({} if self.activation == "leaky_relu" else {"negative_slope": None})
        return {
            name: value
            for name, value in extras.items()
            if value is not None and not (name == "unbiased_running_var" and value)
        }


class Synchronized(NormBase, metaclass=ABCMeta):
    """What every synchronized layer does. `convert` puts it behind other libraries' classes too.

    So it adds no public attribute but `process_group`, which could hide one of theirs.
    """

    _extras: tuple[Any, ...]  # the fields of an `Extras`: plain data, for pickles

    def _synchronize(self, process_group: Any, extras: Extras) -> None:
        self._member = Member(process_group)
        self._set_extras(extras)

    def _set_extras(self, extras: Extras) -> None:
        activation = checked_activation(extras.activation, extras.negative_slope)
        if extras.use_global_stats and self.running_mean is None:
            raise ValueError(
                "use_global_stats=True needs running statistics, but track_running_stats is False"
            )
        self._extras, self._own_activation = tuple(extras), activation
        if type(self).forward is Synchronized.forward:
            self.__module__ = BatchNormBase.__module__  # by which torch.fx tells a leaf

    @property
    def process_group(self) -> Any:
        return self._member.process_group

    @process_group.setter
    def process_group(self, process_group: Any) -> None:
        self._member = Member(process_group, self._member.path)

    def forward(self, input: Tensor, residual: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """`residual` has the input's shape. `mask` lacks its channel axis, and is False at padding."""
        if not isinstance(input, Proxy):
            return self._normalize(input, residual, mask, *self._own_activation)
        # torch.fx is tracing through a subclass's forward.
        tracer: Any = input.tracer
        return tracer.create_proxy(
            "call_method", "_normalize", (self, input, residual, mask, *self._own_activation), {}
        )

    def _normalize(
        self,
        input: Tensor,
        residual: Tensor | None,
        mask: Tensor | None,
        activation: str | None,
        slope: float,
    ) -> Tensor:
        self._check_input_dim(input)
        parameters, buffers = getattr(self, PARAMETERS), getattr(self, BUFFERS)
        try:
            weight, bias = parameters["weight"], parameters["bias"]
            mean, var, batches = (
                buffers["running_mean"],
                buffers["running_var"],
                buffers["num_batches_tracked"],
            )
        except KeyError:  # parametrized, pruned or swapped for a plain tensor
            weight, bias = self.weight, self.bias
            mean, var, batches = self.running_mean, self.running_var, self.num_batches_tracked
        _, _, use_global_stats, unbiased = self._extras
        member = self._member if self.training and not use_global_stats else None
        if member is None:
            batches = None
        if use_global_stats is False if member is None else not self.track_running_stats:
            mean = var = batches = None
        batch_statistics = member is not None or (mean is None and not use_global_stats)
        options = batch_statistics, self.momentum, self.eps, activation, slope, unbiased
        return batch_norm((input, weight, bias, residual, mask, mean, var, batches), options, member)

    def extra_repr(self) -> str:
        shown = Extras(*self._extras).in_effect()
        if self.process_group is not None:
            shown["process_group"] = self.process_group
        return ", ".join([super().extra_repr(), *(f"{name}={value!r}" for name, value in shown.items())])

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        # `convert`, DDP and `model.parameters()` all come through here, which tells the layer its path.
        if not torch.compiler.is_compiling():
            self._member.note_path(prefix)
        return super().named_modules(memo, prefix, remove_duplicate)

    def _replicate_for_data_parallel(self) -> Self:
        if self.training and not Extras(*self._extras).use_global_stats:
            raise RuntimeError("nn.DataParallel cannot synchronize batch norm. Use DistributedDataParallel.")
        return super()._replicate_for_data_parallel()

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError("TorchScript cannot compile a synchronized layer: call syncnorm.revert(model) first.")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgrade_layer(state))
        self._set_extras(Extras(*self._extras))


never_compile_alone(Synchronized.named_modules)  # a compiled DDP wrapper calls it for each layer


def _extra(name: str) -> Any:
    return property(
        lambda layer: getattr(Extras(*layer._extras), name),
        lambda layer, value: layer._set_extras(Extras(*layer._extras)._replace(**{name: value})),
    )


class _Configurable(Synchronized):
    """The public layers' constructor and attributes."""

    activation = _extra("activation")
    negative_slope = _extra("negative_slope")
    use_global_stats = _extra("use_global_stats")
    unbiased_running_var = _extra("unbiased_running_var")

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: str | None = None,
        negative_slope: float = 0.01,
        use_global_stats: bool | None = None,
        unbiased_running_var: bool = True,
    ) -> None:
        if num_features < 1:
            raise ValueError(f"num_features must be at least 1, not {num_features}")
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device=device, dtype=dtype)
        if not bias:
            self.register_parameter("bias", None)
        self._synchronize(
            process_group, Extras(activation, negative_slope, use_global_stats, unbiased_running_var)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        # `Module` would take an activation module for a child, and pass over the property's check.
        if name in Extras._fields:
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _set_extras(self, extras: Extras) -> None:
        super()._set_extras(extras)
        # Tools replace and fold whatever is a torch batch norm, which would lose these two settings.
        public = _PUBLIC.get(type(self), type(self))
        plain = extras.activation is None and extras.use_global_stats is None
        self.__class__ = public if plain else _NO_TORCH_BATCH_NORM.get(public, public)


# Each lists `BatchNormBase` itself, since mmengine's `init_cfg` matches the names of direct bases.


class SyncBatchNorm(_Configurable, nn.BatchNorm2d, BatchNormBase):
    """y = activation(γ·(x − μ)/√(σ² + ε) + β + residual), for x of shape (N, C, ...).

    In training, μ and σ² are taken over every element of a channel on every rank of the group. Ranks may
    hold different numbers of elements, or none. Evaluation never communicates.

    Arguments that are not described here are those of `torch.nn.SyncBatchNorm`.

    Args:
        process_group: None (all ranks), "node", an int k (k consecutive ranks), an mpi4py communicator
            or a torch process group.
        bias: False keeps the scale γ and drops the shift β.
        activation: None, "relu", "leaky_relu", "relu6", "silu", "gelu", "gelu_tanh", "hardswish" or "mish".
            A layer that has one, or `use_global_stats`, is not an instance of torch's batch norms.
        negative_slope: the slope of "leaky_relu".
        use_global_stats: True always uses the running statistics and never updates them. False uses
            this rank's batch in evaluation. None follows `train()` and `eval()`.
        unbiased_running_var: False keeps the biased variance, as Paddle and ONNX do.
    """

    # It is a BatchNorm2d so that tools find it: on a CPU, DDP refuses subclasses of nn.SyncBatchNorm.
    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")


class SyncBatchNorm1d(_Configurable, nn.BatchNorm1d, BatchNormBase):
    """`SyncBatchNorm` for (N, C) and (N, C, L)."""


class SyncBatchNorm2d(_Configurable, nn.BatchNorm2d, BatchNormBase):
    """`SyncBatchNorm` for (N, C, H, W)."""


class SyncBatchNorm3d(_Configurable, nn.BatchNorm3d, BatchNormBase):
    """`SyncBatchNorm` for (N, C, D, H, W)."""


def _without_torch_base(public: Any) -> type:
    """A class that counts as `public` for `isinstance`, but as none of torch's batch norms."""
    members = {
        "__module__": __name__,
        "__reduce_ex__": lambda layer, _: (public, (1,), layer.__getstate__()),
        "_check_input_dim": public._check_input_dim,
    }
    return public.register(type(public.__name__, (_Configurable,), members))


_NO_TORCH_BATCH_NORM: dict[type, type] = {}
for _public in SyncBatchNorm, SyncBatchNorm1d, SyncBatchNorm2d, SyncBatchNorm3d:
    _public.__module__ = "syncnorm"  # as pickles name it
    SyncBatchNorm.register(_public)
    add_fuser_methods(_public.__bases__[1], _public)
    _NO_TORCH_BATCH_NORM[_public] = _without_torch_base(_public)
_PUBLIC = {hidden: public for public, hidden in _NO_TORCH_BATCH_NORM.items()}
