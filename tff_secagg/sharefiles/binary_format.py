"""Share files: a fixed prefix, a JSON header, the values, and a SHA-256 of all that."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tff_secagg.crypto.ring import Ring
from tff_secagg.errors import InputError
from tff_secagg.sharefiles.encoding import blocks
from tff_secagg.sharefiles.models import Array
from tff_secagg.sharefiles.share import (
    Run,
    Share,
    check_version,
    share_from_header,
)

MAGIC = b"TFFSHARE"
_PREFIX = struct.Struct("<8sHIQ")  # Magic, version, bytes of header, bytes of values.
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def mask(like: Array) -> Array:
    """Return uniform bits, which are uniform in a lane of any width."""
    return Ring(2**64).random(like.size).view(np.int64).reshape(like.shape)


def encode(share: Share) -> Iterator[bytes]:
    """Yield the file in pieces, so that it is never whole in memory."""
    checksum = hashlib.sha256()
    for piece in _content(share):
        checksum.update(piece)
        yield piece
    yield checksum.digest()


def _content(share: Share) -> Iterator[bytes]:
    run = share.run
    assert run is not None
    header = json.dumps(share.header()).encode()
    yield _PREFIX.pack(MAGIC, share.version, len(header), _value_bytes(share, run))
    yield header
    for layer, part in run.encoding.parts(share.values):
        for block in blocks(part):
            yield part[block].astype(run.lane(layer), copy=False).tobytes()


def _value_bytes(share: Share, run: Run) -> int:
    width = 2 if share.version == 2 else 1
    layout = run.encoding.layout
    return sum(layer.size * width * run.lane(layer).itemsize for layer in layout)


def decode(path: Path, content: bytes) -> Share:
    header, lanes = _verified_parts(path, content)
    try:
        share = share_from_header(path, False, json.loads(header), np.empty(0))
    except ValueError:
        raise InputError(f"{path} has a damaged header.") from None
    run = share.run
    if run is None or len(lanes) != _value_bytes(share, run):
        raise InputError(f"{path} has a header that does not match its values.")
    values, offset = run.encoding.empty(), 0
    for layer, part in run.encoding.parts(values):
        read = np.frombuffer(lanes, run.lane(layer), part.size, offset)
        part[:] = read.reshape(part.shape)
        offset += read.nbytes
    return dataclasses.replace(share, values=values)


def _verified_parts(path: Path, content: bytes) -> tuple[bytes, memoryview]:
    if len(content) < _PREFIX.size:
        raise InputError(f"{path} is truncated: it has only {len(content)} bytes.")
    _, version, header_bytes, value_bytes = _PREFIX.unpack_from(content)
    check_version(path, version)
    start = _PREFIX.size + header_bytes
    end = start + value_bytes
    if len(content) < end + _CHECKSUM_BYTES:
        raise InputError(
            f"{path} is truncated: it has {len(content):,} of "
            f"{end + _CHECKSUM_BYTES:,} bytes. Copy it again."
        )
    view = memoryview(content)
    if hashlib.sha256(view[:end]).digest() != content[end:]:
        raise InputError(f"{path} is damaged: its checksum is wrong. Copy it again.")
    return content[_PREFIX.size : start], view[start:end]
