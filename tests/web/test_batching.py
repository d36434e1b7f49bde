"""Batching of concurrent jobs in a thread."""

import asyncio
from contextlib import closing
from threading import Event

import pytest

from streamer import Unavailable
from streamer.web.batching import ThreadBatcher


def test_batches_preserve_order_and_respect_capacity():
    batches = []

    def double_jobs(jobs):
        batches.append(jobs)
        return [2 * job for job in jobs]

    async def submit_jobs():
        batcher = ThreadBatcher(
            double_jobs, service_name="Redis", timeout_seconds=60, batch_capacity=8
        )
        with closing(batcher):
            return await asyncio.gather(*(batcher.submit(job, weight=2) for job in range(10)))

    assert asyncio.run(submit_jobs()) == list(range(0, 20, 2))
    assert batches == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_stalled_call_fails_every_job_until_it_returns():
    release_event = Event()
    processed_jobs = []

    def block_until_released(jobs):
        processed_jobs.extend(jobs)
        release_event.wait(30)
        return jobs

    async def submit_jobs():
        batcher = ThreadBatcher(
            block_until_released, service_name="Redis", timeout_seconds=0.3, batch_capacity=1
        )
        with closing(batcher):
            for future in [batcher.submit("running"), batcher.submit("queued")]:
                with pytest.raises(Unavailable, match="Redis has not responded"):
                    await future
            with pytest.raises(Unavailable):
                batcher.submit("rejected")
            release_event.set()
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
            return await batcher.submit("later")

    assert asyncio.run(submit_jobs()) == "later"
    assert processed_jobs == ["running", "later"]
