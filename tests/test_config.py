from gon.config import Schedule


def test_one_limit_override_replaces_both_limits():
    schedule = Schedule(lr=1, steps=5, max_seconds=9).override({"steps": 100, "lr": 2})
    assert schedule == Schedule(lr=2, steps=100)
