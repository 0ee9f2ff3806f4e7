import ctypes.util
import struct

import pytest

from lazyclip._decode import native


def test_a_zstd_that_the_whole_process_sees_is_not_mixed_with_another():
    """OSMesa, which MuJoCo renders with, brings in the system's zstd in this way."""
    if not (name := ctypes.util.find_library("zstd")):
        pytest.skip("the system has no zstd")
    ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
    create = ctypes.cast(ctypes.CDLL(None).ZSTD_createDCtx, ctypes.c_void_p).value
    assert struct.unpack("3P", native._zstd.__wrapped__())[0] == create
