"""Print how many new users a second can rate two items and read their list, by default.

python benchmarks/new_users.py RATINGS.csv

It uses only the API of release 0.1.0, so that `benchmarks.recent` can also run it on that code.
The file has the columns `user`, `item`, `rating` and `time`. Each new user repeats the first two
ratings of a random existing user.
"""

import csv
import sys
import time
from collections import defaultdict
from pathlib import Path
from random import Random

from streamer import Recommender

WARM_UP_USER_COUNT = 50
TIMED_USER_COUNT = 1000


def main() -> None:
    """Load the file in memory, and time the new users."""
    recommender = Recommender.load(sys.argv[1], ":memory:")
    histories = defaultdict(list)
    for row in csv.DictReader(Path(sys.argv[1]).read_text().splitlines()):
        histories[row["user"]].append((row["item"], float(row["rating"])))
    sessions = [ratings[:2] for ratings in histories.values() if len(ratings) > 2]
    sessions = Random(0).choices(sessions, k=WARM_UP_USER_COUNT + TIMED_USER_COUNT)

    durations = []
    personal_count = 0
    for index, session in enumerate(sessions):
        user = f"new-{index}"
        start_time = time.perf_counter()
        for item, rating in session:
            recommender.rate(user, item, rating)
        answer = recommender.top5(user)
        durations.append(time.perf_counter() - start_time)
        personal_count += answer.source == "neighbours"
    if personal_count < 0.9 * len(sessions):
        raise SystemExit(f"only {personal_count} of {len(sessions)} users got a personal list")
    print(TIMED_USER_COUNT / sum(durations[WARM_UP_USER_COUNT:]))


if __name__ == "__main__":
    main()
