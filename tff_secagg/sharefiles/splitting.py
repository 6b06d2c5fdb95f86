"""What a site does: turns its model into one share for each server."""

from __future__ import annotations

import contextlib
import dataclasses
import secrets
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tff_secagg.errors import InputError
from tff_secagg.sharefiles import binary_format, text_format, wide
from tff_secagg.sharefiles.encoding import (
    MAX_ENCODED,
    TEXT_RANGE,
    TEXT_SCALE,
    Encoding,
    Layers,
    check_same_layout,
    layout_of,
    subtract_from,
)
from tff_secagg.sharefiles.models import (
    Array,
    Model,
    PathLike,
    describe,
    is_weight_list,
    read_model,
)
from tff_secagg.sharefiles.share import MAX_CLIENTS, SERVER_NAMES, Run, Share
from tff_secagg.support.atomic import atomic_path
from tff_secagg.support.checks import number, whole_number


@dataclasses.dataclass(frozen=True)
class SplitReport:
    """What ``split`` wrote.

    Attributes:
        run: The run's name.
        shares: The files for each server: "A", "B" and so on.
        values: The number of values in a model.
        clamped: The number of values that were clamped, in all the models.

    Example:
        >>> from tff_secagg import sharefiles
        >>> models = [{"w": [0.5, 1.0]}, {"w": [1.5, 9.0]}]
        >>> report = sharefiles.split(models, "shares", clamp=8)
        >>> report.values, report.clamped
        (2, 1)
    """

    run: str
    shares: dict[str, list[Path]]
    values: int
    clamped: int


def split(
    models: Model | Sequence[Model],
    out: PathLike,
    *,
    servers: int = 2,
    run: str | None = None,
    client: int | None = None,
    clients: int | None = None,
    scale: float | None = None,
    clamp: float | None = None,
    order: Sequence[str] | None = None,
    text: bool = False,
    global_model: Model | None = None,
    overwrite: bool = False,
) -> SplitReport:
    """Write each model's shares into the folder ``out``; after an error, none.

    By default a share keeps float32 weights as they are, in 16 bytes for each value.
    Only their owner can read the files.

    Args:
        models: One model or a list of them. A model is an .npz or .safetensors file, a
            mapping from names to arrays, or a list of arrays.
        out: The folder.
        servers: The number of servers, all of which are needed to learn anything.
        run: For sites that split separately: the name that they all give.
        client: For those sites: the number of this site's first model, from 0.
        clients: For those sites: the number of models that they have in all.
        scale: Values are rounded to multiples of 1 / scale, which makes files smaller.
            By default it is 2⁶⁴, and 1024 for text.
        clamp: Floats are clamped to this magnitude. Without it, one that does not fit
            is an error. Text holds up to 8.
        order: The layers' names, if they are not to be flattened in sorted order.
        text: Write the layout of existing two-server tools.
        global_model: With ``text``, a model to encode, unshared, as global.txt.
        overwrite: Replace files that are there.

    Returns:
        The files for each server, and how many values were clamped.

    Raises:
        InputError: If a model cannot be read, is not finite or has other layers than
            the first, if a value does not fit, if a setting is out of range, or if a
            file is there already.

    Example:
        >>> from tff_secagg import sharefiles
        >>> models = [{"w": [0.5, 1.0]}, {"w": [1.5, 9.0]}]
        >>> report = sharefiles.split(models, "shares")
        >>> [path.name for path in report.shares["A"]]
        ['A_C000.share', 'A_C001.share']
    """
    is_one = not isinstance(models, list | tuple) or is_weight_list(models)
    listed: Sequence[object] = [models] if is_one else models  # type: ignore[assignment]
    if global_model is not None and not text:
        raise InputError("Only the text layout has a global model. Add `text=True`.")
    name, first, clients = _place_in_run(run, client, clients, len(listed))
    sources = [describe(model, f"Model {i}") for i, model in enumerate(listed)]
    layout = layout_of(read_model(listed[0], sources[0]), order, sources[0])
    settings = Run(name, servers, clients, _encoding(layout, scale, clamp, text))
    if text:
        text_format.check_run(settings)
    folder, clamped = Path(out), 0
    paths: dict[str, list[Path]] = {s: [] for s in SERVER_NAMES[: settings.servers]}

    def encode(model: object, source: str) -> Array:
        nonlocal clamped
        layers = read_model(model, source)
        check_same_layout(layout_of(layers, order, source), source, layout, sources[0])
        values, count = settings.encoding.encode(
            layers, source, clamps=clamp is not None
        )
        if text and scale is None:
            text_format.check_layers_survive(settings.encoding, layers, values, source)
        clamped += count
        return values

    with contextlib.ExitStack() as pending:  # Files get their names when it closes.

        def write(path: Path, content: Iterable[bytes]) -> None:
            folder.mkdir(parents=True, exist_ok=True)
            partial = atomic_path(path, overwrite=overwrite, secret=True)
            with pending.enter_context(partial).open("wb") as file:
                file.writelines(content)

        if global_model is not None:
            values = encode(global_model, describe(global_model, "The global model"))
            write(folder / text_format.GLOBAL_NAME, text_format.encode_values(values))
        for index, model in enumerate(listed):
            values = encode(model, sources[index])
            for share in _shares(values, settings, first + index, text, folder):
                paths[str(share.server)].append(share.path)
                for path, content in _files(share).items():
                    write(path, content)
    return SplitReport(name, paths, settings.encoding.size, clamped)


def _encoding(
    layout: Layers, scale: float | None, clamp: float | None, text: bool
) -> Encoding:
    """Return the encoding asked for. Without a clamp, its range is all that fits."""
    if scale is None and text:
        scale = TEXT_SCALE
    if scale is not None:
        scale = float(number("scale", scale))
    if clamp is None:
        if text:
            clamp = TEXT_RANGE
        elif scale:
            clamp = MAX_ENCODED // scale
        else:
            clamp = wide.LIMIT
    return Encoding(layout, scale, float(number("clamp", clamp)))


def _place_in_run(
    run: str | None, client: int | None, clients: int | None, models: int
) -> tuple[str, int, int]:
    """Return the run's name, the first model's client number and the clients in all."""
    if client is None and clients in (None, models):
        return run or secrets.token_hex(4), 0, models
    if not run or client is None or clients is None:
        raise InputError(
            "Sites that split separately each give the common `run=` name, their own "
            "`client=` number and the number of `clients=`."
        )
    clients = whole_number("clients", clients, 1, MAX_CLIENTS)
    client = whole_number("client", client, 0)
    if client > clients - models:
        raise InputError(
            f"With {clients} clients, their numbers run from 0 to {clients - 1}, so "
            f"there is no client {client + models - 1}."
        )
    return run, client, clients


def _shares(
    secret: Array, run: Run, client: int, text: bool, folder: Path
) -> Iterator[Share]:
    """Yield a random share for each server but the last, which gets what is left.

    What is left takes the place of ``secret``, in the same array.
    """
    splits = {client: secrets.token_hex(8)}
    suffix = "txt" if text else "share"
    for index, server in enumerate(SERVER_NAMES[: run.servers], 1):
        values = secret
        if index < run.servers:
            if text:
                values = text_format.mask(run.encoding)
            else:
                values = binary_format.mask(secret)
            subtract_from(secret, values)
        path = folder / f"{server}_C{client:03}.{suffix}"
        yield Share(path, text, run, server, splits, values)


def _files(share: Share) -> dict[Path, Iterable[bytes]]:
    if not share.text:
        return {share.path: binary_format.encode(share)}
    return {
        share.path: text_format.encode_values(share.values),
        text_format.manifest_path(share.path): [text_format.encode_header(share)],
    }
