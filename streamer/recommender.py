"""The public Python API: a facade over `streamer.operations`, with a method for each command.

Function-level imports keep start-up time short: reading a stored list loads neither NumPy nor
numba.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import date
from threading import Event
from typing import IO, Any, Self, Unpack
from uuid import UUID

from sharding.domain.constants import FORGET, MERGE, UNDATED, UNRATE
from sharding.domain.query import Answer
from streamer.backends.base import Backend
from streamer.backends.factory import open_backend
from streamer.config import resolve_connection
from streamer.evaluation.tuning_result import Tuning
from streamer.operations.query import (
    get_status,
    query_similar_items,
    query_top_list,
    query_top_lists,
)
from streamer.operations.write import produce_events, update_items, write_event
from streamer.results import (
    Evaluation,
    Inspection,
    Mined,
    Preview,
    Replay,
    Similar,
    Status,
    Trained,
    UserRatings,
)
from streamer.types import FilePath, ProgressCallback, ignore_progress
from streamer.validation.mapping_options import MappingOptions, build_mapping
from streamer.validation.options import resolve_bad_rows_path, validate_timeout
from streamer.validation.queries import PageOptions, build_batch_queries, build_query
from streamer.validation.scalars import parse_event_time, parse_id, parse_rating

Id = str | int | UUID
TimeValue = str | int | float | date  # ISO 8601 text, a Unix time, a date or a datetime
ColumnMapping = Mapping[str, str] | str  # {"user": "uid"}, or "user=uid"
Weights = (
    Mapping[str, float | str] | str
)  # {"view": 1, "rating": "value"}, or "view=1,rating=value"


class Recommender:
    """An open deployment, either embedded or in a cluster. Threads may share an instance.

    A *source* is a file path, a pandas, Polars or Arrow table, a dict of columns or a list of
    records. Besides the errors that it lists, any method that reaches the store can raise
    `Unavailable`, after which it is safe to retry.

    Example:
        >>> with Recommender.load("ratings.csv", store=":memory:") as recommender:
        ...     recommender.rate("42", "1193", 5)
        ...     for entry in recommender.top5("42").items:
        ...         print(entry.item, entry.score)
    """

    def __init__(self, backend: Backend) -> None:
        """Wrap an open backend. Programs call `load` or `open` instead."""
        self._backend = backend

    @classmethod
    def load(
        cls,
        ratings: Any = None,
        store: FilePath | None = None,
        *,
        kafka: str | None = None,
        kafka_config: FilePath | None = None,
        name: str | None = None,
        items: Any = None,
        item_columns: ColumnMapping | None = None,
        groups: str | None = None,
        similarity: str | None = None,
        neighbours_file: Any = None,
        min_rating: float | None = None,
        renew: str | None = None,
        list_size: int | None = None,
        shards: int | None = None,
        columns: ColumnMapping | None = None,
        weights: Weights | None = None,
        preset: str | None = None,
        aggregate: str | None = None,
        encoding: str | None = None,
        skip_bad_rows: bool | FilePath = False,
        topic: str | None = None,
        source_topic: str | None = None,
        schema_registry: str | None = None,
        from_: TimeValue | None = None,
        snapshot: FilePath | None = None,
        replace: bool = False,
        clear_erasures: bool = False,
        progress: ProgressCallback = ignore_progress,
    ) -> Self:
        """Create a deployment from ratings, from a snapshot, or empty.

        A setting that is None takes the snapshot's value, or else its default.

        Args:
            ratings: A source of ratings.
            store: As in `open`, or `:memory:` for a deployment that is not persisted.
            kafka: As in `open`.
            kafka_config: As in `open`.
            name: As in `open`.
            items: A source of item titles, categories and availability.
            item_columns: Like `columns`, for `items`.
            groups: The neighbour groups, nearest first, as in `20x3,80x1` (size x coefficient).
            similarity: `recent` (the default), with which a user's neighbours follow each of their
                events, or `cosine`, `jaccard` or `pearson` for fixed neighbour lists.
            neighbours_file: A source of `user,neighbour` rows that replaces the neighbour search.
            min_rating: Lower ratings contribute nothing to a score.
            renew: Whose fixed lists are recomputed as ratings arrive: `newcomers` or `never`.
                Without `similarity`, it selects `cosine`.
            list_size: The number of items in each stored list.
            shards: In a cluster, the shard count, which limits the number of active workers.
            columns: The column or nested field of each role, where it is not inferred, and
                parsing options. Like `weights` and `preset`, it also applies to later records.
            weights: The rating of each event type, or `value`. Other types are ignored.
            preset: The defaults of those two for `segment`, `snowplow` or `debezium` records.
            aggregate: How a user's events of one item combine: `latest`, `sum` or `max`.
            encoding: The text encoding of the files, where it is not detected.
            skip_bad_rows: True or a path, to save invalid rows to a file instead of failing.
            topic: In a cluster, the ratings topic. The default is `NAME.ratings`.
            source_topic: In a cluster, an existing topic to read too, which is never written.
            schema_registry: The URL of the Schema Registry of `source_topic`.
            from_: In a cluster, where to start consuming: `earliest`, `latest` or a date.
            snapshot: A file written by `export("snapshot", ...)`, to restore.
            replace: Whether to discard an existing deployment. Forgotten users stay erased.
            clear_erasures: With `replace`, whether to load the ratings of forgotten users too.
            progress: Called with the name of the current stage and its completed fraction.

        Returns:
            The open deployment.

        Raises:
            BadInput: A source or an argument is invalid. An existing deployment is unchanged.
            StreamerError: A deployment exists and `replace` is False.

        Example:
            >>> recommender = Recommender.load("ratings.csv", "shop.db", items="products.csv")
        """
        config = resolve_connection(store=store, kafka=kafka, kafka_config=kafka_config, name=name)
        from streamer.operations import load

        sources = load.LoadSources(
            ratings=ratings,
            items=items,
            neighbours_file=neighbours_file,
            snapshot=snapshot,
            mapping=MappingOptions(columns, weights, preset),
            item_columns=item_columns,
            encoding=encoding,
            bad_rows_path=resolve_bad_rows_path(skip_bad_rows),
        )
        overrides = load.SettingOverrides(
            groups=groups,
            similarity=similarity,
            min_rating=min_rating,
            renew=renew,
            list_size=list_size,
            shards=shards,
            aggregate=aggregate,
        )
        request = load.LoadRequest(
            sources=sources,
            overrides=overrides,
            topic=topic,
            source_topic=source_topic,
            schema_registry=schema_registry,
            topic_start=from_,
            replace=replace,
            clear_erasures=clear_erasures,
        )
        return cls(load.load_deployment(config, request, progress))

    @staticmethod
    def preview(
        ratings: Any = None,
        store: FilePath | None = None,
        *,
        kafka: str | None = None,
        kafka_config: FilePath | None = None,
        columns: ColumnMapping | None = None,
        weights: Weights | None = None,
        preset: str | None = None,
        encoding: str | None = None,
        source_topic: str | None = None,
        schema_registry: str | None = None,
        from_: TimeValue | None = None,
    ) -> Preview:
        """Show how `load`, with the same arguments, would read records. Nothing is written.

        Returns:
            The first events and the counts of `ratings`, or else of the topic's first records.

        Raises:
            BadInput: An argument is invalid, or the source is unreadable.
        """
        from streamer.operations.preview import preview_source, preview_topic

        mapping = build_mapping(columns, weights, preset)
        if ratings is not None:
            return preview_source(ratings, mapping, encoding)
        config = resolve_connection(store=store, kafka=kafka, kafka_config=kafka_config, name=None)
        return preview_topic(
            config, source_topic, mapping, registry_url=schema_registry, start=from_
        )

    @classmethod
    def open(
        cls,
        store: FilePath | None = None,
        *,
        kafka: str | None = None,
        kafka_config: FilePath | None = None,
        name: str | None = None,
    ) -> Self:
        """Open a deployment that `load` has created.

        Args:
            store: A SQLite path or a Redis URL. Default: `STREAMER_STORE`, else `streamer.db`.
            kafka: A cluster's bootstrap servers. Default: `STREAMER_KAFKA`.
            kafka_config: A file of Kafka client settings. Default: `STREAMER_KAFKA_CONFIG`.
            name: The prefix of keys and topics. Default: `STREAMER_NAME`, else `streamer`.

        Returns:
            The open deployment. Close it, or use it as a context manager.

        Raises:
            BadUsage: An argument is invalid.
            StreamerError: There is no deployment at that location.
        """
        config = resolve_connection(store=store, kafka=kafka, kafka_config=kafka_config, name=name)
        return cls(open_backend(config))

    def top5(
        self,
        user: Id,
        at: TimeValue | None = None,
        *,
        n: int = 5,
        explain: bool = False,
        model: str | None = None,
        timeout: float = 5,
        **options: Unpack[PageOptions],
    ) -> Answer:
        """Return a user's recommendations.

        Args:
            user: The user id. An unknown id is not an error.
            at: Count only the events before this time. None counts all events.
            n: The maximum number of items.
            explain: Whether to list the terms of each score in `Entry.because`.
            model: `sequence`, `trending` or a trained model, instead of the user's neighbours.
            timeout: In a cluster, the seconds to wait for a worker, if the query needs one.
            **options: `offset`, `exclude`, `candidates`, `category`, `category_match`,
                `exclude_category`, `include_rated` and `fill`. See `PageOptions`.

        Returns:
            The items, best first. If a current list has none after the filters, they come from
            the fallback, which `source` names. Without its worker, it is `degraded`.

        Raises:
            BadInput: An argument is invalid, or the model is not trained.
            Unavailable: No worker replied to a dated query within `timeout`.

        Example:
            >>> answer = recommender.top5("42", n=3, category="Drama")
            >>> [(entry.item, entry.score) for entry in answer.items]
            [('318', 271), ('858', 240), ('527', 233.5)]
        """
        query = build_query(user, at=at, n=n, explain=explain, model=model, **options)
        return query_top_list(self._backend, query, validate_timeout(timeout))

    def top5_many(
        self,
        users: Iterable[Id],
        at: TimeValue | None = None,
        *,
        n: int = 5,
        explain: bool = False,
        model: str | None = None,
        timeout: float = 5,
        **options: Unpack[PageOptions],
    ) -> list[Answer]:
        """Return `top5` of up to 10,000 users, in the given order. Stored lists are read at once.

        The other arguments are those of `top5`, and `timeout` covers the whole batch.
        """
        template = build_query("-", at=at, n=n, explain=explain, model=model, **options)
        queries = build_batch_queries(users, template)
        return query_top_lists(self._backend, queries, validate_timeout(timeout))

    def recommend(
        self,
        items: Iterable[Id] | Id,
        user: Id | None = None,
        *,
        n: int = 5,
        explain: bool = False,
        timeout: float = 5,
        **options: Unpack[PageOptions],
    ) -> Answer:
        """Return recommendations for a session or a cart. Nothing is written or trained.

        Args:
            items: Up to 1,000 items, oldest first. They are omitted unless `include_rated` is set.
            user: A user whose rated items are omitted too.
            n: As in `top5`.
            explain: As in `top5`.
            timeout: As in `top5`.
            **options: As in `top5`.

        Returns:
            The items of the users who lately liked the latest of `items`, or else the fallback.

        Raises:
            BadInput: An argument is invalid.
        """
        query = build_query(user, session=items, n=n, explain=explain, **options)
        return query_top_list(self._backend, query, validate_timeout(timeout))

    def rate(self, user: Id, item: Id, rating: float, at: TimeValue | None = None) -> None:
        """Write one rating durably. In a cluster, `wait` blocks until the lists reflect it.

        Args:
            user: The user id, which may be new.
            item: The item id, which may be new.
            rating: The rating, which is kept to three decimals.
            at: The time of the rating, or None for now. A user's latest rating of an item counts.

        Raises:
            BadInput: An argument is invalid.
        """
        write_event(
            self._backend,
            user=parse_id(user, "user"),
            item=parse_id(item, "item"),
            value=parse_rating(rating),
            time_ms=parse_event_time(at),
        )

    def unrate(self, user: Id, item: Id, at: TimeValue | None = None) -> None:
        """Remove a user's rating of an item.

        Args:
            user: The user id.
            item: The item id.
            at: The time of the removal, or None for now. Earlier dates still count the rating.

        Raises:
            BadInput: An argument is invalid.
        """
        write_event(
            self._backend,
            user=parse_id(user, "user"),
            item=parse_id(item, "item"),
            value=UNRATE,
            time_ms=parse_event_time(at),
        )

    def forget(self, user: Id) -> None:
        """Erase a user's ratings and lists permanently, and remove them as a neighbour.

        Args:
            user: The user id. Ratings that are dated after the erasure are accepted again.

        Raises:
            BadInput: The id is invalid.
        """
        write_event(
            self._backend, user=parse_id(user, "user"), item="", value=FORGET, time_ms=UNDATED
        )

    def merge_users(self, source: Id, target: Id) -> None:
        """Move a user's history and later events to another user. `merge` is a synonym.

        Args:
            source: The user who ceases to exist, such as a visitor who has logged in. If they are
                merged already, or `target` is merged into them, the call has no effect.
            target: The user who receives the events. Forgetting either user erases both.

        Raises:
            BadInput: An id is invalid.
        """
        write_event(
            self._backend,
            user=parse_id(source, "source"),
            item=parse_id(target, "target"),
            value=MERGE,
            time_ms=UNDATED,
        )

    merge = merge_users

    def produce(
        self,
        source: Any,
        *,
        columns: ColumnMapping | None = None,
        encoding: str | None = None,
        skip_bad_rows: bool | FilePath = False,
    ) -> int:
        """Validate all the events of a source, then write them. `rate_many` is a synonym.

        Args:
            source: A source of events, which the deployment's mapping applies to.
            columns: As in `load`, for this source. They take precedence over the deployment's.
            encoding: The text encoding of a file, where it is not detected.
            skip_bad_rows: True or a path, to save invalid rows to a file instead of failing.

        Returns:
            The number of events written.

        Raises:
            BadInput: The source is unreadable or has an invalid row. Nothing was written.

        Example:
            >>> recommender.produce({"user": ["7", "8"], "item": ["1", "1"], "rating": [4, 5]})
            2
        """
        return produce_events(
            self._backend,
            source,
            columns=columns,
            encoding=encoding,
            bad_rows_path=resolve_bad_rows_path(skip_bad_rows),
        )

    rate_many = produce

    def items(
        self,
        source: Any,
        *,
        columns: ColumnMapping | None = None,
        encoding: str | None = None,
        skip_bad_rows: bool | FilePath = False,
    ) -> int:
        """Add or change items' titles, categories and availability.

        Args:
            source: A source of catalogue entries. A missing field keeps its value.
            columns: The column of each role, where it is not inferred, and parsing options.
            encoding: The text encoding of a file, where it is not detected.
            skip_bad_rows: True or a path, to save invalid rows to a file instead of failing.

        Returns:
            The number of entries written.

        Raises:
            BadInput: The source is unreadable or has an invalid row. Nothing was written.

        Example:
            >>> recommender.items([{"item": "1193", "available": False}])
            1
        """
        return update_items(
            self._backend,
            source,
            columns=columns,
            encoding=encoding,
            bad_rows_path=resolve_bad_rows_path(skip_bad_rows),
        )

    def wait(self, timeout: float | None = None) -> None:
        """Block until the stored lists reflect every write that preceded this call.

        Args:
            timeout: The maximum number of seconds. With None, block while workers are running.

        Raises:
            BadUsage: `timeout` is not a positive number.
            Unavailable: The timeout expired, or a shard has no worker.
        """
        self._backend.wait(None if timeout is None else validate_timeout(timeout))

    def refresh(
        self,
        *,
        groups: str | None = None,
        similarity: str | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> None:
        """Recompute every neighbour list. In a cluster, `wait` blocks until it is applied.

        Args:
            groups: New neighbour groups, as in `load`. None keeps the current ones.
            similarity: A new similarity measure, as in `load`. None keeps the current one.
            progress: Called with the name of the current stage and its completed fraction.

        Raises:
            BadUsage: An argument is invalid.
            StreamerError: A load replaced the deployment during the refresh.
        """
        from streamer.operations.refresh import refresh_neighbours

        refresh_neighbours(self._backend, groups=groups, similarity=similarity, progress=progress)

    def train(
        self,
        model: str,
        *,
        at: TimeValue | None = None,
        as_: str | None = None,
        progress: ProgressCallback = ignore_progress,
        **settings: Any,
    ) -> Trained:
        """Train a model and store it, replacing any model of the same name.

        Args:
            model: The kind of model: `item`, `popular`, `content`, `rules`, or a plug-in's name.
            at: Use only the ratings dated before this time. None uses all of them.
            as_: The name to store it under. The default is `model`.
            progress: Called with the name of the current stage and its completed fraction.
            **settings: The model's options.

        Returns:
            The model's name, effective options and size.

        Raises:
            BadUsage: An argument or an option is invalid.
            StreamerError: A load replaced the deployment during training.

        Example:
            >>> trained = recommender.train("item", keep=50)
            >>> answer = recommender.top5("42", model=trained.name)
        """
        from streamer.operations.train import train_model

        return train_model(
            self._backend, model, name=as_, at=at, option_values=settings, progress=progress
        )

    def similar(
        self,
        item: Id,
        *,
        model: str = "item",
        n: int = 5,
        user: Id | None = None,
        **options: Unpack[PageOptions],
    ) -> Similar:
        """Return the available items nearest to an item. This needs no worker.

        Args:
            item: The item id.
            model: The name of a trained item or content model.
            n: The maximum number of items.
            user: A user whose rated items are omitted.
            **options: As in `top5`. The fallback is used only with `fill`.

        Returns:
            The items, most similar first. There are none if the model does not know `item`.

        Raises:
            BadInput: An argument is invalid, or the model is not trained or has no similarities.
        """
        query = build_query(parse_id(item, "item"), n=n, model=model, **options)
        user_id = None if user is None else parse_id(user, "user")
        return query_similar_items(self._backend, query, user_id)

    def rules(
        self,
        baskets: FilePath | Iterable[Collection[Id]] | None = None,
        *,
        itemsets: bool = False,
        n: int | None = None,
        encoding: str | None = None,
        **thresholds: float | None,
    ) -> Mined:
        """Find association rules or frequent itemsets. The deployment is not modified.

        Args:
            baskets: A file with one basket per line, or collections of item ids. With None, each
                user's liked items form a basket.
            itemsets: Whether to return the frequent itemsets instead of the rules.
            n: The maximum number of results, or None for all.
            encoding: The text encoding of the file, where it is not detected.
            **thresholds: `min_support`, `min_count`, `min_confidence`, `max_length`, `min_rating`.

        Returns:
            The rules by descending confidence, or the itemsets by descending count.

        Raises:
            BadInput: A basket or an argument is invalid.
        """
        from streamer.operations.mine_rules import mine_rules

        return mine_rules(
            self._backend, baskets, itemsets=itemsets, n=n, encoding=encoding, thresholds=thresholds
        )

    def evaluate(
        self,
        ratings: Any = None,
        *,
        model: Iterable[str] | str | None = None,
        groups: Iterable[str] | str | None = None,
        similarity: Iterable[str] | str | None = None,
        k: int = 5,
        holdout: float | None = None,
        at: TimeValue | None = None,
        hit_rating: float | None = None,
        replay: bool = False,
        plot: FilePath | None = None,
        items: Any = None,
        item_columns: ColumnMapping | None = None,
        columns: ColumnMapping | None = None,
        encoding: str | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> Evaluation | Replay:
        """Compare models on held-out ratings. The deployment is not modified.

        Args:
            ratings: A source of ratings. With None, the deployment's ratings are used.
            model: Models with their options, such as `item keep=50`. If `model`, `groups` and
                `similarity` are all None, the built-in models are compared.
            groups: Neighbour groups to compare.
            similarity: User similarities to compare, each with each of `groups`.
            k: The length of the lists.
            holdout: The fraction of the ratings to hold out, latest first.
            at: Hold out the ratings from this time on, instead of a fraction.
            hit_rating: The minimum held-out rating that counts as a hit. Default: the median,
                or the lowest positive rating if the median is 0 or less.
            replay: Whether to compare each model's live lists with its daily lists instead.
            plot: A `.png`, `.svg` or `.pdf` file in which to plot the result.
            items: A source of titles and categories, for the content model.
            item_columns: Like `columns`, for `items`.
            columns: The column of each role in `ratings`, where it is not inferred.
            encoding: The text encoding of the files, where it is not detected.
            progress: Called with the name of the current stage and its completed fraction.

        Returns:
            A `Replay` if `replay` is set, otherwise an `Evaluation`.

        Raises:
            BadInput: A source or an argument is invalid, or the split leaves no hit to find.
        """
        from streamer.evaluation.compare import EvaluationRequest, evaluate_models

        request = EvaluationRequest(
            ratings=ratings,
            items=items,
            columns=columns,
            item_columns=item_columns,
            encoding=encoding,
            model=model,
            groups=groups,
            similarity=similarity,
            k=k,
            holdout=holdout,
            at=at,
            hit_rating=hit_rating,
            replay=replay,
            plot=plot,
        )
        return evaluate_models(self._backend, request, progress)

    def tune(
        self,
        ratings: Any = None,
        *,
        apply: bool = False,
        k: int = 5,
        hit_rating: float | None = None,
        plot: FilePath | None = None,
        columns: ColumnMapping | None = None,
        encoding: str | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> Tuning:
        """Choose neighbour settings and a model by replaying ratings in time order.

        Args:
            ratings: A source of dated ratings. With None, the deployment's ratings are used.
            apply: Whether to `refresh` with the best neighbour settings, if they are significantly
                better than the current ones. Otherwise the deployment is not modified.
            k: The length of the lists.
            hit_rating: As in `evaluate`.
            plot: A `.png`, `.svg` or `.pdf` file in which to plot the result.
            columns: The column of each role in `ratings`, where it is not inferred.
            encoding: The text encoding of the file, where it is not detected.
            progress: Called with the name of the current stage and its completed fraction.

        Returns:
            The choice, made on one period, and each candidate's hit rate in it and in a later one.

        Raises:
            BadInput: A source or an argument is invalid, the ratings are undated or too few, or
                `apply` could replace the lists of a neighbours file.

        Example:
            >>> tuning = recommender.tune(apply=True)
            >>> answer = recommender.top5("42", model=tuning.best.model)
        """
        from streamer.evaluation.tune import TuningRequest, tune_deployment

        request = TuningRequest(
            ratings=ratings,
            columns=columns,
            encoding=encoding,
            k=k,
            hit_rating=hit_rating,
            apply=apply,
            plot=plot,
        )
        return tune_deployment(self._backend, request, progress)

    def inspect(self, user: Id) -> Inspection:
        """Describe a user's state.

        Args:
            user: The user id. An unknown id is not an error.

        Returns:
            The user's shard, neighbours by group, fans, and rated items by rating.

        Raises:
            BadInput: The id is invalid.
        """
        from streamer.operations.inspect import inspect_user

        return inspect_user(self._backend, parse_id(user, "user"))

    def ratings(self, user: Id) -> UserRatings:
        """Return a user's own current ratings, latest first. An unknown user has none.

        Raises:
            BadInput: The id is invalid.
        """
        from streamer.operations.inspect import get_user_ratings

        return get_user_ratings(self._backend, parse_id(user, "user"))

    def status(self) -> Status:
        """Return the settings, the counts, the trained models, and each shard's worker and lag."""
        return get_status(self._backend)

    def export(
        self,
        what: str,
        output: FilePath | IO[str] | IO[bytes] | None = None,
        *,
        at: TimeValue | None = None,
        model: str | None = None,
        n: int | None = None,
        users: FilePath | Iterable[Id] | None = None,
        items: FilePath | Iterable[Id] | None = None,
        deny: FilePath | Iterable[tuple[Id, Id]] | None = None,
        titles: bool = False,
        format: str = "csv",
        progress: ProgressCallback = ignore_progress,
        **page_options: Unpack[PageOptions],
    ) -> None:
        """Write lists, stored data or a snapshot. A file is replaced atomically.

        Args:
            what: `top5`, `similar`, `neighbours`, `ratings`, `rejected` or `snapshot`.
            output: A path, a text or binary stream (left open), or None for standard output.
            at: For `top5` and `neighbours`, count only the events before this time.
            model: For `top5` and `similar`, the name of a trained model.
            n: For `top5` and `similar`, the maximum length of each list.
            users: For `top5` and `ratings`, a file or a list of the users to export.
            items: For `top5` and `similar`, a file or a list of the items that may be listed.
            deny: For `top5`, a file or a list of (user, item) pairs that must not be listed.
            titles: For `top5` and `similar`, whether to add the column `title`.
            format: `csv` or `json` (JSON Lines) for a stream; a file's suffix selects its format.
                `mahout` applies to both.
            progress: Called with the name of the current stage and its completed fraction.
            **page_options: For `top5` and `similar`, as in `top5`. `fill` adds the column `source`.

        Raises:
            BadInput: An argument is invalid, or does not apply to `what`.
            StreamerError: The output cannot be written.

        Example:
            >>> recommender.export("top5", "lists.parquet", n=10)
            >>> recommender.export("snapshot", "backup.db")
        """
        from streamer.operations.export import ExportRequest, export_data
        from streamer.operations.export_lists import ExportOptions

        options = ExportOptions(
            model=None if model == "neighbours" else model,
            n=n,
            users=users,
            items=items,
            deny=deny,
            titles=titles,
            page=page_options,
        )
        request = ExportRequest(kind=what, output=output, format=format, at=at, options=options)
        export_data(self._backend, request, progress)

    def worker(
        self,
        n: int = 1,
        *,
        metrics_port: int | None = None,
        metrics_host: str = "127.0.0.1",
        stop: Event | None = None,
    ) -> None:
        """Run a cluster's worker processes until `stop` is set, or until Ctrl-C.

        Args:
            n: The number of processes.
            metrics_port: The first of `n` consecutive ports for Prometheus metrics, if any.
            metrics_host: The address on which to serve the metrics.
            stop: An event that another thread sets to shut the workers down.

        Raises:
            BadUsage: The deployment is embedded, or an argument is invalid.
            StreamerError: A worker failed with an unrecoverable error.
        """
        from streamer.worker.supervisor import supervise_workers

        config = self._backend.get_cluster_config()
        supervise_workers(config, n, metrics_host, metrics_port, stop or Event())

    def serve(
        self, host: str = "127.0.0.1", port: int = 8000, *, ready: Callable[[str], object] = print
    ) -> None:
        """Serve the HTTP API and the console until Ctrl-C.

        Args:
            host: The address to listen on. Any but a loopback address needs `STREAMER_API_KEY`.
            port: The port to listen on. 0 selects a free one.
            ready: Called with the server's URL once it accepts connections.

        Raises:
            StreamerError: The address cannot be bound, or it needs an API key.
        """
        from streamer.web.server import serve_http

        serve_http(self._backend, host, port, ready)

    def close(self) -> None:
        """Release the files and connections. Every completed write is already durable."""
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
