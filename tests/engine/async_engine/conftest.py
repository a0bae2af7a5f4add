import asyncio
import inspect

import pytest

PATIENCE = 600  # Seconds after which a test that hangs fails.


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs each `async def` test on an event loop of its own."""
    if inspect.iscoroutinefunction(test := pyfuncitem.obj):
        pyfuncitem.obj = lambda **fixtures: asyncio.run(
            asyncio.wait_for(test(**fixtures), PATIENCE)
        )
    return (yield)
