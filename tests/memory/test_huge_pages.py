import sys

import jax
import numpy as np
import psutil
import pytest

from fnllm import huge_pages


@pytest.mark.parametrize("start", [0, 1, 4095])
@pytest.mark.parametrize("size", [0, 5, 4096, 3 * 2**20 + 7])
def test_clear_zeroes_a_used_buffer_and_nothing_beside_it(start, size):
    memory = np.ones(start + size + 5000, np.uint8)
    huge_pages.clear(memory[start : start + size])
    np.testing.assert_array_equal(np.flatnonzero(memory == 0), start + np.arange(size))


def test_arrays_do_not_overlap_and_outlive_their_neighbours():
    zeros = huge_pages.allocator(2**20)
    arrays = [zeros((3, 9001), np.dtype(np.float32)).T for _ in range(12)]  # Not all fit.
    for i, x in enumerate(arrays):
        assert not x.any()
        x.fill(i)
    del arrays[::2]
    assert [np.unique(x).item() for x in arrays] == [1, 3, 5, 7, 9, 11]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_weight_on_the_device_holds_its_memory_until_it_is_deleted():
    zeros, process = huge_pages.allocator(2**27), psutil.Process()
    host = zeros((2**24,), np.dtype(np.float32))
    host.fill(1)
    address, weight = host.ctypes.data, jax.device_put(host, jax.devices("cpu")[0])
    del host
    assert weight.unsafe_buffer_pointer() == address and np.asarray(weight).all()
    before = process.memory_info().rss
    del weight
    jax.device_put(0, jax.devices("cpu")[0])  # JAX lets go of NumPy's arrays at a later call.
    assert before - process.memory_info().rss > 2**25
