"""The layout of existing two-server tools: one signed integer on each line.

Those tools expect nothing else in a client's file, so its header goes into a manifest
beside it, which is checked whenever it is there. A sum's header is its first line.
"""

from __future__ import annotations

import decimal
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from tff_secagg.crypto.ring import Ring
from tff_secagg.errors import InputError
from tff_secagg.sharefiles.encoding import Encoding, blocks
from tff_secagg.sharefiles.models import Array
from tff_secagg.sharefiles.share import Run, Share, check_version, share_from_header
from tff_secagg.support.text import decode_text

GLOBAL_NAME = "global.txt"
MAX_CLIENTS = 4096  # Their sum stays within 2⁵², which float64 holds exactly.
SHARE_BOUND = 2**40
_MAX_HIDDEN = 2**24
_HEADER_MARK = "# tff-secagg "
_CLIENT_FILE = re.compile(r"([AB])_C(\d{1,6})\b", re.IGNORECASE)
# The break before a line that is not a bare integer within int64, as `split` writes.
_BEFORE_OTHER_LINE = re.compile(r"\n(?!-?[0-9]{1,18}\n|\Z)")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?")


def check_run(run: Run) -> None:
    if run.servers != 2 or run.clients > MAX_CLIENTS:
        raise InputError(
            f"Text shares are for 2 servers and at most {MAX_CLIENTS:,} clients."
        )
    assert run.encoding.scale is not None
    if run.encoding.scale * run.encoding.clamp > _MAX_HIDDEN:
        raise InputError(
            "Text shares would hide little with scale × clamp over 2^24. Lower one of "
            "them, or leave out `text=True`."
        )


def check_layers_survive(
    encoding: Encoding, model: Mapping[str, Array], values: Array, source: str
) -> None:
    """Refuse a layer that rounds to all zeros at the other tools' scale."""
    for layer, part in encoding.parts(values):
        if model[layer.name].any() and not part.any():
            raise InputError(
                f"{source}: all of layer {layer.name!r} would round to zero in text "
                "shares. Leave out `text=True`, or choose a `scale=` yourself."
            )


def mask(encoding: Encoding) -> Array:
    """Return share A: independent of the secret, with room for B to stay in bounds."""
    values = np.empty(encoding.size, np.int64)
    for layer, part in encoding.parts(values):
        bound = SHARE_BOUND - encoding.limit(layer)
        if layer.size:
            part[:] = Ring(2 * bound + 1).random(layer.size).view(np.int64) - bound
    return values


def manifest_path(path: Path) -> Path:
    return path.with_name(f"manifest_{path.stem}.json")


def encode_values(values: Array) -> Iterator[bytes]:
    for block in blocks(values):
        numbers = tuple(values[block].tolist())
        yield b"%d\n" * len(numbers) % numbers


def encode_header(share: Share) -> bytes:
    header = share.header()
    header["sha256"] = _checksum(header, share.values)
    return json.dumps(header).encode() + b"\n"


def encode_sum(share: Share) -> Iterator[bytes]:
    yield _HEADER_MARK.encode() + encode_header(share)
    yield from encode_values(share.values)


def decode(path: Path, content: bytes) -> Share:
    if path.name.lower() == GLOBAL_NAME:
        raise InputError(f"{path} is the global model, not a share.")
    text = decode_text(content, path)
    manifest = manifest_path(path)
    if text.startswith(_HEADER_MARK):
        header = text.partition("\n")[0].removeprefix(_HEADER_MARK)
        return _checked(path, path, header, text)
    if manifest.exists():
        header = decode_text(manifest.read_bytes(), manifest)
        return _checked(path, manifest, header, text)
    values = _parse(path, text)
    if named := _CLIENT_FILE.match(path.name):
        return Share(path, True, None, named[1].upper(), {int(named[2]): None}, values)
    return Share(path, True, None, None, {}, values)


def _checked(path: Path, header_path: Path, header_text: str, text: str) -> Share:
    try:
        header = json.loads(header_text)
        version, checksum = header["format"], header.pop("sha256")
        count = int(header["values"])
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{header_path} has a truncated or damaged header.") from None
    check_version(header_path, version)
    values = _parse(path, text)
    if len(values) < count:
        raise InputError(
            f"{path} is truncated: it has {len(values):,} of {count:,} values."
        )
    if checksum != _checksum(header, values):
        raise InputError(
            f"{path} is truncated, damaged or from another run: it does not match the "
            f"checksum in {header_path.name}."
        )
    return share_from_header(path, True, header, values)


def _checksum(header: dict[str, object], values: Array) -> str:
    # It covers the numbers and not the text, which an editor may reformat.
    described = json.dumps(header, sort_keys=True).encode()
    return hashlib.sha256(described + values.astype("<i8").tobytes()).hexdigest()


def _parse(path: Path, text: str) -> Array:
    body = text.partition("\n")[2] if text.startswith("#") else text
    if body and not _BEFORE_OTHER_LINE.search("\n" + body):
        return np.fromstring(body, np.int64, sep="\n")  # Quick, but checks nothing.
    return _parse_lines(path, text.split("\n"))


def _parse_lines(path: Path, lines: list[str]) -> Array:
    cells = [cell for line in lines if (cell := _without_comment(line))]
    if not cells:
        raise InputError(f"{path} is empty or truncated: it holds no values.")
    try:
        return np.array(cells, np.int64)
    except (OverflowError, ValueError):
        pass
    # Some tools write integers as floats, such as 1.234e+03.
    numbers = [
        _parse_line(path, number, cell)
        for number, line in enumerate(lines, 1)
        if (cell := _without_comment(line))
    ]
    digits = max(len(number.as_tuple().digits) for number in numbers)
    if max(map(abs, numbers)) >= 10 ** max(digits, 6):
        raise InputError(
            f"{path} was saved with only {digits} digits, which has rounded its "
            "values. Save it again with every digit."
        )
    return np.array([int(number) for number in numbers], np.int64)


def _without_comment(line: str) -> str:
    return line.partition("#")[0].strip()


def _parse_line(path: Path, line: int, cell: str) -> decimal.Decimal:
    # The cell is part of a secret, so no message shows it.
    if _NUMBER.fullmatch(cell):
        number = decimal.Decimal(cell)
        if abs(number) < 2**63 and number == int(number):
            return number
    raise InputError(
        f"{path} is truncated or malformed: line {line} is not one whole number, such "
        "as -1234 or 1.234e+03."
    )
