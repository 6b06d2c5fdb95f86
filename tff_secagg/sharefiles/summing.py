"""What the servers and the receiver do: add shares, and combine the servers' sums."""

from __future__ import annotations

import dataclasses
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from tff_secagg.errors import InputError
from tff_secagg.sharefiles import binary_format, matching, text_format
from tff_secagg.sharefiles.encoding import (
    TEXT_RANGE,
    TEXT_SCALE,
    Encoding,
    add_to,
    blocks,
    check_same_layout,
    layout_of,
)
from tff_secagg.sharefiles.models import (
    Array,
    Model,
    PathLike,
    describe,
    is_weight_list,
    read_model,
    write_model,
)
from tff_secagg.sharefiles.share import Share
from tff_secagg.support.atomic import atomic_path
from tff_secagg.support.checks import number


def add(
    shares: Iterable[PathLike],
    out: PathLike,
    *,
    clients: int | None = None,
    overwrite: bool = False,
) -> int:
    """Add one server's shares into the file ``out``.

    Args:
        shares: This server's file from every client.
        out: The sum, which is text if the shares are.
        clients: How many there must be. Text files without a manifest do not say.
        overwrite: Replace ``out`` if it is there.

    Returns:
        The number of clients in the sum.

    Raises:
        InputError: If a share is damaged, repeated, missing, or of another server or
            run, or if ``out`` is there already.

    Example:
        >>> from tff_secagg import sharefiles
        >>> models = [{"w": [0.5, 1.0]}, {"w": [1.5, 2.0]}]
        >>> report = sharefiles.split(models, "shares")
        >>> sharefiles.add(report.shares["A"], "A.sum")
        2
    """
    total = _ServerSum()
    for index, share in enumerate(_read_all(shares)):
        # A file of unknown origin counts as the next client.
        total.add(dataclasses.replace(share, splits=share.splits or {index: None}))
    result = total.result()
    matching.count_clients(result, clients)
    encode = text_format.encode_sum if result.text else binary_format.encode
    Path(out).parent.mkdir(parents=True, exist_ok=True)
    with (
        atomic_path(out, overwrite=overwrite, secret=True) as partial,
        partial.open("wb") as file,
    ):
        file.writelines(encode(result))
    return len(result.splits)


def combine(
    sums: Iterable[PathLike],
    like: Model,
    out: PathLike | None = None,
    *,
    mean: bool = False,
    clients: int | None = None,
    scale: float | None = None,
    order: Sequence[str] | None = None,
    overwrite: bool = False,
) -> dict[str, Array] | list[Array]:
    """Turn the servers' sums into the sum, or the mean, of the models.

    Args:
        sums: Each server's sum. Its shares may stand in for a sum.
        like: A model with the right names, shapes and types.
        out: An .npz or .safetensors file to write the result to.
        mean: Divide by the number of clients. Integer layers are then rounded.
        clients: The number of clients, for text files that do not say.
        scale: The scale, for text files that do not say; by default 1024.
        order: The layers' order, for text files that do not say; by default sorted.
        overwrite: Replace ``out`` if it is there.

    Returns:
        The layers by name, or as a list if ``like`` is one.

    Raises:
        InputError: If a server or a client is missing, the sums do not belong
            together, or ``like`` has other layers.

    Example:
        >>> from tff_secagg import sharefiles
        >>> models = [{"w": [0.5, 1.0]}, {"w": [1.5, 2.0]}]
        >>> report = sharefiles.split(models, "shares")
        >>> for server, paths in report.shares.items():
        ...     _ = sharefiles.add(paths, f"{server}.sum")
        >>> sharefiles.combine(["A.sum", "B.sum"], models[0], mean=True)["w"].tolist()
        [1.0, 1.5]
    """
    source = describe(like, "The model given as `like`")
    model = read_model(like, source)
    totals = _sum_by_server(sums)
    matching.check_all_servers(totals)
    clients = max(matching.count_clients(total, clients) or 0 for total in totals)
    if mean and not clients:
        raise InputError(
            "These sums do not say how many clients they hold. Give `clients=`."
        )
    described = next((total for total in totals if total.run), totals[0])
    encoding = _encoding(described, model, source, scale, order)
    total = _reveal(totals, described, encoding)
    result = encoding.decode(total, model, clients if mean else 1)
    if out is not None:
        write_model(result, Path(out), overwrite)
    if is_weight_list(like):
        return [result[name] for name in model]
    return result


class _ServerSum:
    """A running sum of one server's shares, with each client at most once.

    It is kept in the first share's array.
    """

    def __init__(self) -> None:
        self._sum: Share | None = None
        self._paths: dict[int, Path] = {}
        self._splits: dict[int, str | None] = {}

    def add(self, share: Share) -> None:
        if self._sum and share.server != self._sum.server:
            raise InputError(
                f"{self._sum.path} and {share.path} are for different servers, "
                f"{self._sum.server or 'unnamed'} and {share.server or 'unnamed'}. A "
                "server adds only its own shares."
            )
        if repeated := share.splits.keys() & self._paths.keys():
            raise InputError(
                f"Repeated client {min(repeated)} for server {share.server}: it is in "
                f"both {self._paths[min(repeated)]} and {share.path}."
            )
        self._paths |= dict.fromkeys(share.splits, share.path)
        self._splits |= share.splits
        if self._sum:
            add_to(self._sum.values, share.values)
            share = dataclasses.replace(self._sum, run=self._sum.run or share.run)
        self._sum = share

    def result(self) -> Share:
        assert self._sum is not None
        return dataclasses.replace(self._sum, splits=self._splits)


def _read_all(paths: Iterable[PathLike]) -> Iterator[Share]:
    """Yield the shares one at a time, each checked to be of the same run."""
    reference: Share | None = None
    unnamed: dict[bytes, Path] = {}
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    for path in map(Path, paths):
        content = path.read_bytes()
        # A file that is cut off inside its magic bytes is binary too.
        if content and binary_format.MAGIC.startswith(content[:8]):
            share = binary_format.decode(path, content)
        else:
            share = text_format.decode(path, content)
        if reference:
            matching.check_same_run(share, reference)
        if not reference or (share.run and not reference.run):
            reference = share
        if share.server is None:  # Only its content can show that it came before.
            digest = hashlib.sha256(share.values.tobytes()).digest()
            if digest in unnamed:
                raise InputError(f"Repeated share: {unnamed[digest]} and {path}.")
            unnamed[digest] = path
        yield share
    if reference is None:
        raise InputError("No share files were given.")


def _sum_by_server(paths: Iterable[PathLike]) -> list[Share]:
    totals: dict[str | Path, _ServerSum] = {}
    for share in _read_all(paths):
        totals.setdefault(share.server or share.path, _ServerSum()).add(share)
    return [total.result() for total in totals.values()]


def _encoding(
    share: Share,
    model: Mapping[str, Array],
    source: str,
    scale: float | None,
    order: Sequence[str] | None,
) -> Encoding:
    """Return the encoding that the share records, or else the one asked for."""
    if scale is not None:
        scale = number("scale", scale)
    if share.run is None:
        if scale is None:
            scale = TEXT_SCALE
        encoding = Encoding(layout_of(model, order, source), scale, TEXT_RANGE)
    else:
        encoding = share.run.encoding
        order = order or [layer.name for layer in encoding.layout]
        layout = layout_of(model, order, source)
        check_same_layout(layout, source, encoding.layout, str(share.path))
        if scale not in (None, encoding.scale):
            own = f"{encoding.scale:g}" if encoding.scale else "2^64"
            raise InputError(f"{share.path} has the scale {own}, not {scale:g}.")
    if encoding.size != len(share.values):
        raise InputError(
            f"{share.path} holds {len(share.values):,} values and {source} holds "
            f"{encoding.size:,}: the shares are truncated, or have a different layout."
        )
    return encoding


def _reveal(sums: Sequence[Share], described: Share, encoding: Encoding) -> Array:
    """Add the servers' sums. A total beyond its bound shows shares that do not fit."""
    run = described.run
    total, *others = (share.values for share in sums)
    for other in others:
        add_to(total, other)
    most = run.clients if run else text_format.MAX_CLIENTS
    for layer, part in encoding.parts(total):
        if run and not described.text:
            for block in blocks(part):  # Narrowing reduces by the modulus.
                part[block] = part[block].astype(run.lane(layer))
        bound = most * encoding.limit(layer)
        whole = part if encoding.scale else part[:, 1]
        if ((whole < -bound) | (whole > bound)).any():
            raise InputError(
                f"The shares do not cancel in layer {layer.name!r}: they are from "
                "different runs, a client is missing or repeated at one server, or a "
                "file is truncated."
            )
    return total
