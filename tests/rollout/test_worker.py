import asyncio
import gc

import pytest

from rollout.records import Prompt, Sampling
from rollout.worker import Batch, Draw, RolloutWorker
from storage.dumps import recorder


class Endless(RolloutWorker):
    def __init__(self):
        self._tags, self._scoring = recorder.current(), {}

    async def _play(self, *_):
        await asyncio.Event().wait()


def test_a_batch_that_is_stopped_in_its_middle_logs_no_error():
    reported = []

    async def scenario():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: reported.append(context["message"]))
        batch = Batch(None, "r", "r", "train", 0, Sampling(4), 2, [Draw(n, 0, Prompt("p", "d", [])) for n in range(2)])
        task = asyncio.ensure_future(Endless().generate(batch))
        await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await asyncio.sleep(0.01)

    asyncio.run(scenario())
    gc.collect()
    assert reported == []
