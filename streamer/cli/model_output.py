"""Printing of the results of `train`, `similar`, `rules`, `evaluate` and `tune`."""

import click

from sharding.domain.settings import RECENT
from streamer.cli.app import print_message
from streamer.cli.output import INDENT, print_entries, print_table
from streamer.evaluation.tuning_result import Estimate, Period, Trial, Tuning
from streamer.formatting import escape_control_characters
from streamer.models.defaults import LIVE_MODELS
from streamer.results import Evaluation, FrequentSet, Mined, Replay, Rule, Similar, Trained

METRIC_LABELS = {
    "ndcg": "nDCG",
    "precision": "precision",
    "recall": "recall",
    "hit_rate": "hit rate",
}


class _FixedPoint(float):
    """A number that a table right-aligns and shows with four decimals."""

    def __str__(self) -> str:
        return f"{self:.4f}"


def print_trained_model(model: Trained) -> None:
    """Print the size of a model's training data, and the command that queries it."""
    if model.bytes:
        ratings_clause = f" and {model.ratings:,} ratings" if model.ratings else ""
        print_message(f"Trained {model.name} on {model.items:,} items{ratings_clause}.")
    else:
        print_message(f"The model {model.name} is live, and needs no training.")
    print_message(f"Next: streamer top5 USER --model {model.name}")


def print_similar_items(similar: Similar, first_rank: int) -> None:
    """Print an item's nearest items, numbering them from `first_rank`."""
    item = escape_control_characters(similar.item)
    model = escape_control_characters(similar.source)
    if not similar.known:
        print_message(f"The item {item} is unknown to the model. If it is new, train again.")
    elif not similar.items:
        print_message(f"Nothing to list for {item}.")
    print_message(f"The model {model} was built at {similar.built}.")
    print_entries(similar.items, first_rank=first_rank, score_header="similarity")


def print_mining_result(mined: Mined) -> None:
    """Print the frequent itemsets or the rules, followed by their total and the thresholds."""
    if mined.itemsets is not None:
        noun = "frequent sets"
        header = ["count", "support", "items"]
        rows = [_build_itemset_row(itemset) for itemset in mined.itemsets]
    else:
        noun = "rules"
        header = ["count", "support", "confidence", "lift", "rule"]
        rows = [_build_rule_row(rule) for rule in mined.rules or ()]
    print_table(header, rows)
    length_clause = "" if mined.max_length is None else f" of up to {mined.max_length} items"
    summary = (
        f"{mined.found:,} {noun}{length_clause}, each in at least {mined.min_count:,} of "
        f"{mined.baskets:,} baskets."
    )
    if len(rows) < mined.found:
        summary += f" These are the first {len(rows):,}: -n shows more."
    print_message(summary)


def print_evaluation(result: Evaluation | Replay) -> None:
    """Print the split, the metrics with their confidence intervals, and the conclusion."""
    print_message(
        f"Trained on {result.trained_on:,} ratings and held out {result.held_out:,}: "
        f"{result.split}.\nA hit is a rating of {result.hit_rating} or more. "
        f"{result.users:,} users count, and ± gives 95% intervals."
    )
    if isinstance(result, Replay):
        _print_replay(result)
    else:
        _print_model_comparison(result)


def print_tuning(tuning: Tuning) -> None:
    """Print each candidate's hit rates in both periods, and how to use the choice."""
    print_message(
        f"Loaded {tuning.trained_on:,} ratings and replayed the rest.\n"
        f"Selection period: {_format_period(tuning.selection)}.\n"
        f"Test period: {_format_period(tuning.test)}.\n"
        f"A hit is a rating of {tuning.hit_rating} or more of an item in the user's top "
        f"{tuning.k}, and ± gives 95% intervals."
    )
    rows = [
        (
            _format_trial_label(trial, current=tuning.current),
            _format_estimate(trial.selection),
            _format_estimate(trial.test),
            None if trial == tuning.current else _format_estimate(trial.gain, sign="+"),
        )
        for trial in tuning.results
    ]
    print_table(["candidate", "selection hit rate", "test hit rate", "test gain on current"], rows)
    click.echo("\n" + "\n".join(_build_tuning_advice(tuning)))


def _build_tuning_advice(tuning: Tuning) -> list[str]:
    settings = tuning.best_settings
    flags = f"--similarity {settings.similarity} --groups {settings.groups}"
    if settings == tuning.current:
        lines = ["Keep the current neighbour settings: no others are significantly better."]
    elif tuning.applied:
        lines = [f"Applied the best neighbour settings: {flags}"]
    else:
        lines = ["Other neighbour settings won the selection period. To apply them:"]
        lines.append(f"{INDENT}streamer refresh {flags}")
    if tuning.best == settings:
        return [*lines, "No model is significantly better than the neighbours."]
    model = tuning.best.model
    lines.append(f"The model {model} beat the neighbours in the selection period. To use it:")
    if model == "item":
        lines.append(f"{INDENT}streamer train {model}")
    lines.append(f"{INDENT}streamer top5 USER --model {model}")
    if model in LIVE_MODELS and settings.similarity != RECENT:
        lines.append(f"In a cluster, it needs `streamer refresh --similarity {RECENT}` first.")
    return lines


def _format_trial_label(trial: Trial, *, current: Trial) -> str:
    if trial == current:
        return f"{trial.label} (current)"
    return f"{trial.label} (most rated)" if trial.model == "popular" else trial.label


def _format_period(period: Period) -> str:
    return f"{period.start} to {period.end}, {period.queries:,} queries by {period.users:,} users"


def _format_estimate(estimate: Estimate, sign: str = "") -> str:
    return _format_interval(estimate.value, estimate.margin, sign)


def _build_itemset_row(itemset: FrequentSet) -> list[object]:
    return [itemset.count, _FixedPoint(itemset.support), ", ".join(itemset.items)]


def _build_rule_row(rule: Rule) -> list[object]:
    return [
        rule.count,
        _FixedPoint(rule.support),
        _FixedPoint(rule.confidence),
        _FixedPoint(rule.lift),
        f"{', '.join(rule.antecedent)} => {rule.consequent}",
    ]


def _print_replay(replay: Replay) -> None:
    rows = [
        (policy.lists, policy.hits, _format_interval(policy.hit_rate, policy.margin))
        for policy in replay.results
    ]
    print_table(["lists", f"hits in {replay.asked:,}", f"hit rate@{replay.k}"], rows)
    click.echo(f"\nLive lists gain {_format_interval(replay.gain, replay.margin)} on the second.")


def _print_model_comparison(evaluation: Evaluation) -> None:
    rows = []
    for quality in evaluation.results:
        intervals = [
            _format_interval(getattr(quality, metric), quality.margins[metric])
            for metric in METRIC_LABELS
        ]
        rows.append([quality.model, *intervals, _FixedPoint(quality.coverage)])
    metric_headers = [f"{label}@{evaluation.k}" for label in METRIC_LABELS.values()]
    print_table(["model", *metric_headers, "coverage"], rows)
    conclusion = f"Best by nDCG: {evaluation.best}."
    tied_models = [quality.model for quality in evaluation.results[1:] if quality.rivals_best]
    if tied_models:
        conclusion += f" Statistically tied with it: {'; '.join(tied_models)}."
    click.echo("\n" + escape_control_characters(conclusion))


def _format_interval(value: float, margin: float, sign: str = "") -> str:
    return f"{value:{sign}.4f} ±{margin:.4f}"
