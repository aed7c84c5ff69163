"""A run in the background."""

import asyncio


def test_start_works_inside_a_running_event_loop(start):
    async def cell():
        return start("run.steps=1").wait(show=False).step

    assert asyncio.run(cell()) == 1
