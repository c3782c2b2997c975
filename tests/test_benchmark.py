"""The benchmark's way of measuring."""

from scripts.benchmark.timing import measure


def test_a_contenders_peak_memory_is_its_own_and_not_that_of_the_benchmark():
    """This process holds torch, which is several hundred megabytes."""
    assert measure("-c", "pass").megabytes < 50
    assert 100 < measure("-c", "held = b'x' * (100 << 20)").megabytes < 150
