"""Decodes users' text files, whichever program saved them."""

from __future__ import annotations

from pathlib import Path

from tff_secagg.errors import InputError


def decode(content: bytes, encoding: str | None = None) -> tuple[str, str]:
    """Return the text, with lines ending in \\n, and the name of its encoding.

    Without ``encoding``, Beautiful Soup follows a byte-order mark, or else tries UTF-8
    and then Windows-1252. It guesses only for bytes that are neither.

    Raises:
        UnicodeError: The bytes are not text, or not in the encoding that was given.
        LookupError: There is no such encoding.
    """
    if encoding is None:
        from bs4 import UnicodeDammit  # Slow to import.

        decoded = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"])
        text, encoding = decoded.unicode_markup or "", str(decoded.original_encoding)
        if text and decoded.contains_replacement_characters:
            raise UnicodeError
    else:
        text = content.decode(encoding)
    if "\0" in text:  # A binary file.
        raise UnicodeError
    text = text.strip("\ufeff\x1a")  # A byte-order mark, and DOS's end-of-file mark.
    if "\r" in text:  # Far quicker than a search for two characters.
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text, encoding


def decode_text(content: bytes, path: Path) -> str:
    """Return the text of a file whose encoding users have no way to name."""
    try:
        return decode(content)[0]
    except UnicodeError:
        raise InputError(
            f"{path} is not a text file, or is damaged. Save it as UTF-8."
        ) from None
