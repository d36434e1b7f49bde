"""The command line's tables."""

from sharding.domain.query import Entry
from streamer.cli.output import print_entries


def test_only_trending_scores_are_rounded(capsys):
    entries = [
        Entry("a", 1234.567, source="neighbours"),
        Entry("b", 30.500000123),
        Entry("c", 0.002812345),
    ]
    print_entries(entries, first_rank=1, score_header="score", source="trending")
    assert capsys.readouterr().out.splitlines()[1:] == [
        "   1  a     1234.567  neighbours",
        "   2  b        30.50",
        "   3  c     0.002812",
    ]
