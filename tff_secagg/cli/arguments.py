"""What the subcommands share about their arguments."""

from __future__ import annotations

import argparse
import re
from collections.abc import Container
from typing import TypeAlias

from tff_secagg.training.options.option import flag_of

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

# A message quotes an argument as `label=`, `text=True`, `header=2` or `decimal=","`.
_QUOTED = re.compile(r'`(?P<name>\w+)=(?:True|"?(?P<value>[^"`]+)"?)?`')
# A failed check begins with the argument's name, as in "bits must be".
_CHECKED = re.compile(r"^(?P<name>\w+)(?= must be )")


def in_terms_of_flags(message: str, names: Container[str]) -> str:
    """Respell the Python arguments in an error message that are among these flags."""

    def as_flag(match: re.Match[str]) -> str:
        if match["name"] not in names:
            return match[0]
        value = (match.groupdict().get("value") or "").replace("False", "none")
        return f"{flag_of(match['name'])} {value}".rstrip()

    return _QUOTED.sub(as_flag, _CHECKED.sub(as_flag, message))
