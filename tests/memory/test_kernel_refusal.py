from unittest import mock

import pytest

import fnllm
from fnllm.config import static
from fnllm.models.checkpoint import loader
from fnllm_kernels import Backend


def test_a_shape_that_the_kernels_refuse_loads_no_weights(tiny, monkeypatch):
    monkeypatch.setattr(static, "choose_backend", lambda *_: Backend.PALLAS)
    monkeypatch.setattr(loader, "read", mock.Mock(side_effect=AssertionError("it loaded")))
    with pytest.raises(fnllm.InputError, match=r"a page size of 16, 32.*kernels=xla"):
        fnllm.Engine(tiny, dtype="bfloat16", page_size=24)
