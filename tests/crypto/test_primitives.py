"""The generator and the keys, against published vectors."""

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from tff_secagg.crypto import keys
from tff_secagg.crypto.prg import Keystream, Prg, new_seed

unhex = bytes.fromhex


def stream(prg, count):
    out = np.empty(count, np.uint8)
    prg.fill(out)
    return out


def test_prg_matches_nist_sp_800_38a_f_5_5():
    key = unhex("603deb1015ca71be2b73aef0857d77811f352c073b6108d72d9810a30914dff4")
    plaintext = unhex(
        "6bc1bee22e409f96e93d7e117393172aae2d8a571e03ac9c9eb76fac45af8e51"
        "30c81c46a35ce411e5fbc1191a0a52eff69f2445df4f9b17ad2b417be66c3710"
    )
    counter = modes.CTR(unhex("f0f1f2f3f4f5f6f7f8f9fafbfcfdfeff"))
    prg = Keystream(algorithms.AES256(key), counter)
    keystream = np.concatenate([stream(prg, 5), stream(prg, 59)])
    assert (keystream ^ np.frombuffer(plaintext, np.uint8)).tobytes() == unhex(
        "601ec313775789a5b7a7f504bbf3d228f443e3ca4d62b59aca84e990cacaf5c5"
        "2b0930daa23de94ce87017ba2d84988ddfc9c58db67aada613c2dd08457941a6"
    )


def test_a_long_fill_is_one_unbroken_stream():
    seed, count = new_seed(), 2_500_003
    encryptor = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor()
    assert stream(Prg(seed), count).tobytes() == encryptor.update(bytes(count))


def test_prg_refuses_a_short_seed():
    with pytest.raises(ValueError):
        Prg(bytes(16))


def test_derive_matches_rfc_5869_case_3():
    assert keys.derive(b"\x0b" * 22, b"") == unhex(
        "8da4e775a563c18f715f802a063c5a31b8a11f5c5ee1879ec3454e5f3c738d2d"
    )


def test_agreement_matches_rfc_7748():
    alice = keys.KeyPair(
        unhex("77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a")
    )
    bob = unhex("de9edb7d7b7dc1b4d35b61c2ece435373f8343c85b78674dadfc7e146f882b4f")
    assert alice.public == unhex(
        "8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a"
    )
    assert alice.agree(bob) == unhex(
        "4a5d9d5ba4ce2de1728e3bf480350f25e07e21c947d19e3376f09b3c1e161742"
    )


def test_encryption_notices_any_changed_byte_or_context():
    key = new_seed()
    sealed = keys.encrypt(key, b"share", b"route")
    assert keys.decrypt(key, sealed, b"route") == b"share"
    assert sealed != keys.encrypt(key, b"share", b"route")
    with pytest.raises(ValueError, match="tag"):
        keys.decrypt(key, sealed, b"other")
    for index in range(len(sealed)):
        changed = bytearray(sealed)
        changed[index] ^= 1
        with pytest.raises(ValueError, match="tag"):
            keys.decrypt(key, bytes(changed), b"route")
