"""The step that users write: a change of the clipped update, undone after the sum.

The rest of the chain sizes its range, its noise and its proofs by the clipping norm. A
user's function could break that bound by mistake, and with it the privacy guarantee. So
the function states how far it may stretch a value, and this step enforces the claim:
it measures each transformed value, and scales down one that is too long.
"""

from __future__ import annotations

import abc
import dataclasses
from collections import OrderedDict
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose import chain
from tff_secagg.aggregators.compose import tensors as ops
from tff_secagg.aggregators.compose.chain import Built, Chain, Known, Pending
from tff_secagg.aggregators.compose.tensors import Output, Struct, Tensor, Type, Value
from tff_secagg.errors import InputError
from tff_secagg.support import checks


class Transform(abc.ABC):
    """The base of a step of your own, between a mean's clipping and its encoding.

    Write `forward` in TensorFlow, and `inverse` if the server must undo it. Give an
    instance to a mean as its ``transform``. Make the class a dataclass, and the mean's
    ``repr`` shows its settings.

    Attributes:
        stretch: The L2 norm of what `forward` returns is at most this many clipping
            norms. A longer result is scaled down to that. The encoding's range, the
            noise and the proofs are sized for it.

    Example:
        >>> import numpy as np, tensorflow_federated as tff, tff_secagg as sa
        >>> class KeepPositive(sa.Transform):
        ...     def forward(self, tensors, seed):
        ...         return [(tensor + abs(tensor)) / 2 for tensor in tensors]
        >>> mean = sa.robust_mean(clip=5.0, weighted=False, transform=KeepPositive())
        >>> process = mean.create(tff.TensorType(np.float32, [2]))
        >>> with sa.simulate():
        ...     print(process.next(process.initialize(), [[6.0, -8.0]] * 3).result)
        [3. 0.]
    """

    stretch: float = 1.0

    @abc.abstractmethod
    def forward(self, tensors: list[Tensor], seed: Tensor) -> list[Tensor]:
        """Change one client's update. This is traced into the client's graph.

        Args:
            tensors: The update's float tensors, zeroed and clipped but not weighted.
                An update of all zeros stays zeros, whatever this returns.
            seed: A seed for ``tf.random.stateless_*``. It is public, the same at all
                clients and the server, and new in each round. For draws that differ
                between clients, as in stochastic rounding, use ``tf.random.uniform``.

        Returns:
            A list of float tensors, of any number and shape.
        """

    def inverse(
        self, tensors: list[Tensor], seed: Tensor, shapes: list[tf.TensorShape]
    ) -> list[Tensor]:
        """Change the mean back, at the server. By default it is left as it is.

        Args:
            tensors: The mean of what `forward` returned, with any noise.
            seed: The seed that `forward` got in this round.
            shapes: The shapes of the tensors that `forward` got.

        Returns:
            A list of tensors with those shapes.
        """
        return tensors


Transforms: TypeAlias = Transform | Sequence[Transform] | None


def transform_steps(given: Transforms) -> list[TransformStep]:
    """Return the steps for a mean's argument ``transform``."""
    if given is None:
        return []
    if isinstance(given, list | tuple):
        return [step for one in given for step in transform_steps(one)]
    if not isinstance(given, Transform):
        raise InputError(
            "transform must be an instance of a subclass of Transform, or a list of "
            f"them, but is {given!r}."
        )
    return [TransformStep(given, checks.positive("stretch", given.stretch))]


@dataclasses.dataclass(frozen=True)
class TransformStep:
    """Runs a `Transform` on the floats. Integer tensors pass by unchanged.

    Norm: multiplies the clipping norm by ``stretch``, and clips to the product.
    """

    transform: Transform
    stretch: float

    def build(self, known: Known, rest: Chain) -> Built:
        if known.limited_by != "clipping":
            raise InputError(
                "A transform's stretch is counted in clipping norms, so the mean must "
                "clip. Give clip a finite number or a Quantile."
            )
        sent_type = self._transformed_type(known.value_type)
        inner = rest.build(dataclasses.replace(known, value_type=sent_type))

        def initialize() -> Value:
            seed = ops.at_server(np.zeros(2, np.int64))
            return chain.zip_at_server({"seed": seed, "inner": inner.initialize()})

        def at_client(
            value: Struct, terms: Struct, limit: Tensor, seed: Tensor
        ) -> object:
            return self._at_client(known, ops.leaves(value), terms, limit, seed)

        def at_server(mean: Struct, seed: Tensor) -> object:
            restored = self._restored(known.value_type, ops.leaves(mean), seed)
            return ops.pack(known.value_type, restored), seed + 1

        def next_fn(state: Value, pending: Pending) -> Output:
            seed = tff.federated_broadcast(state["seed"])
            value, terms, limit_at_clients, flags = ops.apply(
                at_client, pending.value, pending.terms, pending.limit_at_clients, seed
            )
            limit = ops.apply(self._stretched, pending.limit)
            output = inner.next(
                state["inner"], Pending(value, terms, limit, limit_at_clients)
            )
            result, next_seed = ops.apply(at_server, output.result, state["seed"])
            next_state = chain.zip_at_server({"seed": next_seed, "inner": output.state})
            measurements = output.measurements
            if known.counts:
                measurements = chain.merge(chain.secure_counts(flags), measurements)
            return Output(next_state, result, measurements)

        return Built(initialize, next_fn)

    @property
    def _name(self) -> str:
        return type(self.transform).__name__

    def _stretched(self, limit: Tensor) -> Tensor:
        return ops.cast_saturating(ops.double(limit) * self.stretch, tf.float32)

    def _transformed_type(self, value_type: Type) -> Type:
        """Trace ``forward`` once to learn what it returns. The integers come last."""
        with tf.Graph().as_default():
            leaves = [
                tf.compat.v1.placeholder(leaf.dtype, leaf.shape)
                for leaf in ops.leaves(value_type)
            ]
            floats = self._forward(ops.floats(leaves), tf.zeros([2], tf.int64))
        specs = [tf.TensorSpec(t.shape, t.dtype) for t in (*floats, *_integers(leaves))]
        return tff.types.tensorflow_to_type(specs)

    def _forward(self, floats: list[Tensor], seed: Tensor) -> list[Tensor]:
        return self._checked_floats("forward", self.transform.forward(floats, seed))

    def _checked_floats(self, method: str, returned: object) -> list[Tensor]:
        if isinstance(returned, list | tuple) and all(
            isinstance(one, tf.Tensor) and one.dtype.is_floating for one in returned
        ):
            return list(returned)
        raise InputError(
            f"{self._name}.{method} must return a list of float tensors, but returned "
            f"{returned!r}."
        )

    def _at_client(
        self,
        known: Known,
        leaves: list[Tensor],
        terms: Struct,
        limit: Tensor,
        seed: Tensor,
    ) -> object:
        """Return a client's transformed value, its new terms, limit and flag."""
        clipped = [
            ops.cast_towards_zero(ops.times(tensor, terms.scale), tensor.dtype)
            for tensor in ops.floats(leaves)
        ]
        # ε compares a client with one that sends zeros. If zeros could become anything
        # else, the two would differ by up to twice the limit.
        is_zero = tf.equal(ops.norm(clipped, 1), 0)
        floats = self._forward(clipped, seed)
        norm = ops.norm(floats, 2)
        broken = ~is_zero & ~tf.math.is_finite(norm)
        if known.counts:  # In a private mean, an error would tell of this client.
            error = InputError(f"{self._name}.forward returned NaN or infinity.")
            norm = ops.refused_if(broken, error, norm)
        usable = ~is_zero & ~broken
        floats = [tf.where(usable, tensor, tf.zeros_like(tensor)) for tensor in floats]

        limit = self._stretched(limit)
        scale = ops.clipping_scale(tf.where(usable, norm, ops.double(0)), limit)
        scale *= ops.double(terms.scale > 0)
        terms = OrderedDict(scale=scale, weight=terms.weight, kept=terms.kept)
        # A transform that keeps the norm may pass the limit by a few roundings.
        shortened = usable & (norm > ops.double(limit) * (1 + 2**-10))
        flags = chain.as_counts({"shortened_count": shortened})
        return [*floats, *_integers(leaves)], terms, limit, flags

    def _restored(
        self, value_type: Type, mean: list[Tensor], seed: Tensor
    ) -> list[Tensor]:
        """Return the mean's tensors in the order, shapes and dtypes of the value's."""
        specs = list(map(tf.TensorSpec, ops.shapes(value_type), ops.dtypes(value_type)))
        shapes = [spec.shape for spec in specs if spec.dtype.is_floating]
        returned = self.transform.inverse(ops.floats(mean), seed, list(shapes))
        floats = self._checked_floats("inverse", returned)
        if len(floats) != len(shapes) or not all(
            shape.is_compatible_with(tensor.shape)
            for shape, tensor in zip(shapes, floats, strict=True)
        ):
            raise InputError(
                f"{self._name}.inverse must return tensors of the shapes "
                f"{', '.join(map(str, shapes))}, but returned "
                f"{', '.join(str(tensor.shape) for tensor in floats)}."
            )
        integers, restored = _integers(mean), []
        for spec in specs:
            if spec.dtype.is_floating:
                tensor = tf.cast(floats.pop(0), spec.dtype)
            else:
                tensor = integers.pop(0)
            restored.append(tf.ensure_shape(tensor, spec.shape))
        return restored


def _integers(leaves: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in leaves if tensor.dtype.is_integer]
