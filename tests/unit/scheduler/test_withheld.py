"""A withheld job keeps its place and does not start, and the jobs behind it pass it."""

import pytest

from dibs.scheduler.backlog import Backlog
from dibs.scheduler.messages import SetWithheld
from tests.support.paper import HOUR, Paper, box


@pytest.fixture(autouse=True)
def few_searches(monkeypatch):
    """Fails a decision that goes round in a circle, which would otherwise never return."""
    allowed, search = list(range(100)), Backlog.next_not_withheld

    def counted(backlog, job_id):
        allowed.pop()
        return search(backlog, job_id)

    monkeypatch.setattr(Backlog, "next_not_withheld", counted)


def withhold(paper, names, withheld=True):
    paper.scheduler.apply(SetWithheld(names.split(), withheld))
    return paper


def test_others_pass_it_until_it_is_let_go():
    paper = withhold(Paper(box(1)).add("a b c d e"), "a b d")
    assert paper.decide() == ("c", "")
    assert withhold(paper.end("c"), "b", withheld=False).decide() == ("b", "")
    assert paper.end("b").decide() == ("e", "")
    assert paper.end("e").decide() == ("", "")
    assert withhold(paper, "a d", withheld=False).decide() == ("a", "")


@pytest.mark.parametrize("line", ["short long", "long short longer"])
def test_it_is_not_offered_for_backfill(line):
    paper = Paper(box()).run("holder", time_limit=2 * HOUR).add("big", gpus=4, priority=9)
    for name in line.split():
        paper.add(name, time_limit=HOUR if name == "short" else 9 * HOUR)
    assert withhold(paper, "short").decide() == ("", "")
    assert withhold(paper, "short", withheld=False).decide() == ("short", "")
