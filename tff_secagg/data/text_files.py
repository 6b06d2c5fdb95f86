"""Reads a file of text, gzipped or not, within the limit on its size."""

from __future__ import annotations

import codecs
import gzip
import zlib
from pathlib import Path

from tff_secagg.errors import InputError
from tff_secagg.support.text import decode

MAX_TEXT_BYTES = 2**28


def read_text(path: Path, encoding: str | None) -> tuple[str, str]:
    """Return the text and the name of its encoding."""
    with path.open("rb") as file:
        gzipped = file.peek(2).startswith(b"\x1f\x8b")
        stream = gzip.GzipFile(fileobj=file) if gzipped else file
        try:
            content = stream.read(MAX_TEXT_BYTES + 1)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise InputError(f"{path} is truncated or damaged.") from None
    if len(content) > MAX_TEXT_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB of text. Save the "
            "data as NPZ."
        )
    try:
        text, encoding = decode(content, encoding)
    except UnicodeError:
        tried = encoding or "UTF-8 or Windows-1252"
        raise InputError(
            f"{path} is not a text file in {tried}. Name its encoding, such as cp1251, "
            "gbk or utf-16-le, with `encoding=`."
        ) from None
    except (LookupError, TypeError):
        raise InputError(
            f"encoding must be a name such as cp1251, not {encoding!r}."
        ) from None
    return text, codecs.lookup(encoding).name
