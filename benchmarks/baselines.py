"""The two fastest known alternatives to streamer, measured in ratings per second."""

import time
from typing import Any

import numpy as np
import redis
from scipy import sparse
from sparse_dot_topn import sp_matmul_topn

from benchmarks.measurement import measure_seconds
from benchmarks.workload import Workload
from deploy.servers import Redis

SAMPLE_POINT_COUNT = 10  # positions in the stream at which recomputation is timed
RATED_PENALTY = -1e7  # added to a score, it excludes an item from its rater's list
SORTED_SET_RATING_COUNT = 5000
MAX_SORTED_SET_USERS = 20_000  # a sorted set takes about 190 KB for each user
FAN_OUT_SCRIPT = """
local fans = redis.call('LRANGE', 'fans:' .. ARGV[1], 0, -1)
for index = 1, #fans, 2 do
  redis.call('ZINCRBY', 'top:' .. fans[index], fans[index + 1] * ARGV[3], ARGV[2])
end
redis.call('ZINCRBY', 'top:' .. ARGV[1], -1e7, ARGV[2])
"""


def measure_recompute_rate(workload: Workload, batch_size: int) -> float:
    """Time sparse_dot_topn, on 2 threads, recomputing the lists that each batch affects.

    Building its matrices is not timed.
    """
    first_end = workload.stream_start + 1000
    ends = np.linspace(first_end, workload.rating_count, SAMPLE_POINT_COUNT, dtype=int)
    durations = [
        measure_recompute_seconds(workload, workload.weights, end, batch_size) for end in ends
    ]
    return batch_size / float(np.mean(durations))


def measure_recompute_seconds(workload: Workload, weights: Any, end: int, batch_size: int) -> float:
    """Return the mean time to recompute the lists that a batch before the index `end` affects."""
    fans = weights.T.tocsr()
    penalties = RATED_PENALTY * sparse.eye_array(len(workload.user_ids))
    left = sparse.csr_matrix(sparse.hstack([weights, penalties], "csr", np.float32))
    rows = slice(end)
    blocks = [workload.build_matrix(rows), workload.build_matrix(rows, fill_value=1)]
    right = sparse.csr_matrix(sparse.vstack(blocks, "csr", np.float32))
    seconds = 0.0
    repeats = 1 if batch_size > 1 else 30
    for start in range(end - 1000, end, 1000 // repeats)[:repeats]:
        authors = np.unique(workload.user_codes[start : start + batch_size])
        affected_users = np.union1d(fans[authors].indices, authors)
        affected_rows = left[affected_users]
        start_time = time.perf_counter()
        top_k = sp_matmul_topn(affected_rows, right, 5, threshold=0, sort=True, n_threads=2)
        seconds += time.perf_counter() - start_time
    if top_k[[0]].data.tolist() != _compute_top_scores(workload, weights, affected_users[0], rows):
        raise SystemExit("the recompute baseline's scores differ from the formula")
    return seconds / repeats


def measure_cluster_baseline(workload: Workload) -> tuple[str, float]:
    """Return the name and rate of a worker's baseline: sorted sets, if they fit in memory."""
    if len(workload.user_ids) > MAX_SORTED_SET_USERS:
        return "recompute", measure_recompute_rate(workload, batch_size=1000)
    with Redis(workload.directory / "baseline", "--appendonly", "no") as server:
        return "sorted sets", measure_sorted_set_rate(workload, server.url)


def measure_sorted_set_rate(workload: Workload, redis_url: str) -> float:
    """Time a Redis sorted set for each user, with one pipelined Lua call for each rating."""
    client = redis.Redis.from_url(redis_url)
    _load_sorted_sets(workload, client)

    # Sample the whole stream, since the cost depends on each author's number of fans.
    timed_rows = np.linspace(
        workload.stream_start, workload.rating_count - 1, SORTED_SET_RATING_COUNT, dtype=int
    )
    script = client.register_script(FAN_OUT_SCRIPT)
    pipeline = client.pipeline(transaction=False)

    def send_ratings(rows: np.ndarray) -> None:
        for row in rows:
            user = int(workload.user_codes[row])
            item = int(workload.item_codes[row])
            script([], [user, item, float(workload.ratings[row])], pipeline)
        pipeline.execute()

    seconds = sum(measure_seconds(send_ratings, rows) for rows in np.array_split(timed_rows, 10))
    user = workload.user_codes[timed_rows[-1]]
    entries = client.zrevrangebyscore(f"top:{user}", "+inf", "(0", start=0, num=5, withscores=True)
    applied_rows = np.r_[: workload.stream_start, timed_rows]
    expected = _compute_top_scores(workload, workload.weights, user, applied_rows)
    if [score for _, score in entries] != expected:
        raise SystemExit("the sorted-set baseline's scores differ from the formula")
    return len(timed_rows) / seconds


def _load_sorted_sets(workload: Workload, client: redis.Redis) -> None:
    loaded_rows = slice(workload.stream_start)
    fans = workload.weights.T.tocsr()
    penalties = RATED_PENALTY * workload.build_matrix(loaded_rows, fill_value=1)
    scores = workload.weights @ workload.build_matrix(loaded_rows) + penalties
    for user in range(len(workload.user_ids)):
        user_scores = scores[[user]]
        if user_scores.nnz:
            members = zip(user_scores.indices.tolist(), user_scores.data.tolist(), strict=True)
            client.zadd(f"top:{user}", dict(members))
        user_fans = fans[[user]]
        if user_fans.nnz:
            pairs = np.column_stack([user_fans.indices, user_fans.data])
            client.rpush(f"fans:{user}", *pairs.ravel().tolist())


def _compute_top_scores(
    workload: Workload, weights: Any, user: int, rows: slice | np.ndarray
) -> list[float]:
    penalties = RATED_PENALTY * workload.build_matrix(rows, fill_value=1)[[user]]
    scores = weights[[user]] @ workload.build_matrix(rows) + penalties
    return sorted(scores.data[scores.data > 0].tolist(), reverse=True)[:5]
