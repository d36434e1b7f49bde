"""A random scenario with a site's input: an aggregate, a mapped source topic, and merges."""

from itertools import count

from msgspec.structs import replace

from sharding.domain.settings import AGGREGATES, LATEST
from sharding.engine.merges import decode_link
from tests.simulation.random_scenario import ITEM_COUNT, RandomScenario
from tests.simulation.simulated_cluster import SITE_MAPPING, SimulatedCluster
from tests.support.event_streams import RATINGS


class Person:
    """The user ids of one person, and the merges that join them: a tree, or a cycle.

    Attributes:
        root: The id under which the reference has the events. In a cycle, the cluster chooses it.
    """

    def __init__(self, random, name):
        self.users = [f"<{name}.{index}>" for index in range(random.randint(2, 4))]
        self.root = self.users[0]
        self.is_cycle = random.random() < 0.4
        self.targets = {
            user: self.users[index - 1 if self.is_cycle else random.randrange(index)]
            for index, user in enumerate(self.users)
            if index or self.is_cycle
        }


class SiteScenario(RandomScenario):
    """Adds the records of some `Person`s to each phase, and forgets some of them."""

    def __init__(self, monkeypatch, random):
        super().__init__(monkeypatch, random)
        self._persons = [Person(random, f"person{index}") for index in range(random.randint(0, 3))]
        self._event_times = count(1)  # distinct, so that no result depends on the arrival order
        self._pending_actions = []

    def _create_cluster(self, monkeypatch, random, settings, *arguments, **options):
        settings = replace(settings, aggregate=random.choice(AGGREGATES), mapping=SITE_MAPPING)
        source_partition_count = random.choice([0, 1, 3])
        cluster = SimulatedCluster(
            monkeypatch,
            random,
            settings,
            *arguments,
            **options,
            source_partition_count=source_partition_count,
        )
        if settings.aggregate != LATEST:
            cluster.clock_resolution_ms = random.choice([1, 20])
            # Only a pair's last future-dated rating is ordered against an undated `unrate`.
            cluster.produce_future_dated = lambda record, _: cluster.produce_undated(record)
        return cluster

    def _stream_records(self, start_time):
        random = self._random
        actions = []
        for person in self._persons:
            actions += [(self._produce_event, person)] * random.randint(1, 12)
            merged_users = [*person.targets, *random.choices(list(person.targets), k=2)]
            actions += [(self._produce_merge, person, user) for user in merged_users]
        random.shuffle(actions)
        actions += [
            (self._forget_person, person)
            for person in self._persons
            if not person.is_cycle and random.random() < 0.3
        ]
        self._pending_actions = actions
        super()._stream_records(start_time)
        self._run_until(lambda: not self._pending_actions)

    def _inject_events(self):
        if self._pending_actions and self._random.random() < 0.3:
            action, *arguments = self._pending_actions.pop(0)
            action(*arguments)
        super()._inject_events()

    def _produce_event(self, person):
        random = self._random
        user = random.choice(person.users)
        record = {"user": user, "item": str(random.randrange(ITEM_COUNT // 2))}
        record |= {"op": "unrate"} if random.random() < 0.15 else {"rating": random.choice(RATINGS)}
        self._cluster.produce_records(record | {"time": next(self._event_times)})
        self._cluster.move_reference_events(user, person.root)

    def _produce_merge(self, person, user):
        self._cluster.produce_undated({"op": "merge", "user": user, "into": person.targets[user]})

    def _forget_person(self, person):
        self._cluster.produce_undated({"op": "forget", "user": person.root})
        self._cluster.reference.erasure_times |= dict.fromkeys(person.users, 0)
        self._cluster.reordered_users.update(person.users)
        self._persons.remove(person)

    def _check_lists(self):
        store = self._cluster.store
        targets = {
            user: decode_link(data).target
            for shard in store.shards
            for user, data in store.read_merge_links(shard).items()
        }
        for person in self._persons:
            [root] = [user for user in person.users if not targets.get(user)]
            assert person.is_cycle or root == person.root, f"the final target of {person.root}"
            self._cluster.move_reference_events(person.root, root)
            person.root = root
        super()._check_lists()
