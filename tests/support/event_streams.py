"""Seeded streams of records, small enough for ties and repeats to be common."""

RATINGS = (1, 2, 3, 3, 4, 4, 5, 5, 5, 0, -2, 0.5, 4.125, 900)
CATEGORIES = ("red", "green", "blue")


def generate_ratings(random, count, users=12, items=30, start=0):
    """Return `count` ratings, one per second from `start`, with skewed item popularity."""
    return [
        {
            "user": f"u{random.randrange(users)}",
            "item": str(int(items * random.random() ** 2)),
            "rating": random.randint(1, 5),
            "time": start + index,
        }
        for index in range(count)
    ]


def generate_mixed_records(
    random, count, users=12, items=30, start=0, forgets=0.01, item_changes=0.04
):
    """Return re-ratings, removals, late and duplicate events, erasures and item changes.

    `forgets` and `item_changes` are the probabilities of those two record types.
    """
    records = []
    for record in generate_ratings(random, count, users, items, start):
        user = record["user"]
        item = record["item"]
        sample = random.random()
        time = max(0, record["time"] - random.choice([0, 0, 0, 1, 5, 200])) // 2 * 2
        if sample < forgets:
            records.append({"op": "forget", "user": user, "time": time})
        elif sample < forgets + item_changes:
            change = random.choice(
                [
                    {"available": random.random() < 0.5},
                    {"title": f"Title {time}", "categories": random.sample(CATEGORIES, 2)},
                ]
            )
            records.append({"op": "item", "item": item, **change})
        elif sample > 0.95 and records:
            records.append(random.choice(records))
        elif sample > 0.83:
            records.append({"op": "unrate", "user": user, "item": item, "time": time})
        else:
            records.append(record | {"rating": random.choice(RATINGS), "time": time})
    return records


def split_into_batches(random, records):
    """Yield consecutive slices of `records` with random sizes."""
    while records:
        size = random.choice([1, 1, 2, 5, 20, 100])
        yield records[:size]
        records = records[size:]
