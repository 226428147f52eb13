"""A program written against a release keeps working."""

import pytest


@pytest.fixture(scope="module")
def facts():
    from tests.release import surface  # loads Transformers, which collecting the quick tests must not

    return surface.recorded(), surface.current()


def test_nothing_public_has_gone_or_changed(facts):
    recorded, current = facts
    assert sorted(recorded - current) == []


def test_whatever_is_public_is_recorded(facts):
    recorded, current = facts
    assert sorted(current - recorded) == [], "once it is right for good, run: python -m tests.release.surface"
