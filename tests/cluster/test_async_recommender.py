"""`AsyncRecommender` on a cluster."""

import asyncio

from streamer import AsyncRecommender, Unavailable
from streamer.async_recommender import THREADS_PER_POOL
from tests.support.http_server import RATINGS

USERS = [f"u{index}" for index in range(30)] + ["unknown"]


def test_current_lists_are_read_while_dated_queries_wait_for_a_worker(cluster):
    blocking = cluster.load(RATINGS)
    expected = [blocking.top5(user) for user in USERS]

    async def read_without_workers():
        async with await AsyncRecommender.open(**cluster.connection) as recommender:
            dated_queries = [
                asyncio.create_task(recommender.top5("u1", "2002-01-01", timeout=3))
                for _ in range(2 * THREADS_PER_POOL)
            ]
            await asyncio.sleep(0.1)
            assert await asyncio.gather(*map(recommender.top5, USERS)) == expected
            assert (await recommender.top5("u1", n=60)).degraded
            answers = await recommender.top5_many(USERS, n=12)
            assert answers == blocking.top5_many(USERS, n=12)
            assert not any(query.done() for query in dated_queries)
            errors = await asyncio.gather(*dated_queries, return_exceptions=True)
            assert {type(error) for error in errors} == {Unavailable}

    asyncio.run(read_without_workers())
