from p2psync.throttling import Backoff


def test_a_backoff_doubles_up_to_its_longest_delay():
    backoff = Backoff(0.25, 3.0)
    assert [backoff.fail() for _ in range(6)] == [0.25, 0.5, 1.0, 2.0, 3.0, 3.0]
    assert backoff.failures == 6


def test_a_backoff_shows_the_next_delay_without_counting_a_failure():
    backoff = Backoff(1.0, 100.0, factor=1.5)
    assert backoff.delay == 1.0
    backoff.fail()
    assert backoff.delay == 1.5
    assert backoff.failures == 1


def test_a_backoff_starts_over_after_any_number_of_failures():
    backoff = Backoff(1.0, 300.0)
    for _ in range(2000):  # more doublings than a float can hold
        backoff.fail()
    assert backoff.delay == 300.0
    backoff.reset()
    assert backoff.failures == 0
    assert backoff.fail() == 1.0
