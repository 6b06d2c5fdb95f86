"""Modular arithmetic, bit packing, the mask generator, Shamir sharing and keys."""
