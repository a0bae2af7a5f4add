import gc
import weakref

import pytest

from fnllm.engine.host_programs import HostPrograms
from fnllm.engine.programs import Programs
from tests import engines


@pytest.mark.parametrize("make", [Programs, lambda config: HostPrograms(config.scheduler, True)])
def test_a_dropped_set_is_freed_without_the_collector(engine, make):
    gc.disable()
    try:
        dropped = weakref.ref(make(engines.runner(engine).config))
        assert dropped() is None
    finally:
        gc.enable()
