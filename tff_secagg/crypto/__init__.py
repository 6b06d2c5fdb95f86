"""The primitives that protocols are built from. None of them knows about rounds.

`ring` and `field` do modular arithmetic on arrays, and `packing` turns it into bytes.
`prg` expands seeds into masks, `shamir` shares secrets, `keys` agrees and derives keys,
and `noise` draws for differential privacy. `kernels` has compiled versions of the inner
loops, and `compiled` decides when they run.
"""
