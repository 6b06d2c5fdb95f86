"""Checks that shares belong together. Any that do not would add up to noise."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tff_secagg.errors import InputError
from tff_secagg.sharefiles.encoding import check_same_layout
from tff_secagg.sharefiles.share import MAX_CLIENTS, SERVER_NAMES, Share
from tff_secagg.support.checks import whole_number


def check_same_run(share: Share, other: Share) -> None:
    """Refuse two shares that differ in anything that both of them state."""
    both = f"{other.path} and {share.path}"
    if share.text != other.text:
        raise InputError(f"{both} are from different runs: only one of them is text.")
    if share.run and other.run:
        mine, theirs = share.run, other.run

        def require_equal(problem: str, one: object, another: object) -> None:
            if one != another:
                raise InputError(f"{both} {problem}: {one!r} and {another!r}.")

        require_equal("are from different runs", theirs.name, mine.name)
        counts = "count different numbers of"
        require_equal(f"{counts} clients", theirs.clients, mine.clients)
        require_equal(f"{counts} servers", theirs.servers, mine.servers)
        encoding, wanted = mine.encoding, theirs.encoding
        require_equal("have different scales", wanted.scale, encoding.scale)
        require_equal("have different clamps", wanted.clamp, encoding.clamp)
        check_same_layout(
            encoding.layout, str(share.path), wanted.layout, str(other.path)
        )
    if len(share.values) != len(other.values):
        raise InputError(
            f"{both} hold {len(other.values):,} and {len(share.values):,} values: one "
            "is truncated, or they have different layouts."
        )


def count_clients(total: Share, stated: int | None) -> int | None:
    """Return the number of clients in a server's sum, if known; none may be missing."""
    if stated is not None:
        stated = whole_number("clients", stated, 1, MAX_CLIENTS)
    if not total.splits:
        return stated
    expected = stated or max(total.splits) + 1
    if total.run:
        expected = total.run.clients
    if stated not in (None, expected) or max(total.splits) >= expected:
        found = max(expected, max(total.splits) + 1)
        raise InputError(
            f"The shares are of {found} clients, not {stated or expected}."
        )
    if missing := set(range(expected)) - set(total.splits):
        raise InputError(
            f"Missing {_clients(missing)} of {expected} (numbered from 0) among the "
            f"shares with {total.path}."
        )
    return expected


def check_all_servers(sums: Sequence[Share]) -> None:
    """Require one sum from each server, all over the same splits."""
    servers = next((share.run.servers for share in sums if share.run), 2)
    missing = set(SERVER_NAMES[:servers]) - {share.server for share in sums}
    if len(sums) < servers and all(share.server for share in sums):
        raise InputError(
            f"Missing the sum of server {' and '.join(sorted(missing))}: all {servers} "
            "servers are needed."
        )
    if len(sums) != servers:
        raise InputError(
            f"Expected one sum from each of {servers} servers, not {len(sums)}. Shares "
            "are told apart by names such as A_C000.txt."
        )
    first, *others = [share for share in sums if share.splits] or sums
    for share in others:
        if odd := first.splits.keys() ^ share.splits.keys():
            raise InputError(
                f"Missing {_clients(odd)} from one of {first.path} and {share.path}."
            )
        redone = [
            client
            for client, name in share.splits.items()
            if name and first.splits[client] not in (name, None)
        ]
        if redone:
            raise InputError(
                f"{first.path} and {share.path} are from different runs of split for "
                f"{_clients(redone)}. Every server needs its share of the same split."
            )


def _clients(numbers: Collection[int]) -> str:
    listed = ", ".join(map(str, sorted(numbers)[:10]))
    if len(numbers) == 1:
        return f"client {listed}"
    if len(numbers) > 10:
        listed += f" and {len(numbers) - 10} more"
    return f"clients {listed}"
