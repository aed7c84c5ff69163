"""User code for tiny runs."""

import asyncio
import zlib


def prompts():
    return [{"prompt": f"Say hello to number {number}.", "answer": str(number)} for number in range(10)]


def held_out():
    return [{"prompt": f"Greet {number}.", "answer": str(number)} for number in range(4)]


def varied(completion_ids):
    """Between 0 and 1.5, and nearly always different within a group."""
    return zlib.crc32(repr(completion_ids).encode()) % 1000 / 666


def stops(finish_reason):
    return finish_reason == "stop"


def constant():
    return 0.35


def raises_on_odd(completion_ids):
    if completion_ids[-1] % 2:
        raise ValueError("odd")
    return varied(completion_ids)


def always_raises():
    return 1 / 0


async def one_straggler(prompt, env, start):
    trajectory = start(prompt.messages)
    await trajectory.generate()
    await asyncio.sleep(3 * (prompt.answer == "2"))
    return trajectory
