import pytest

from lazyclip._io.names import natural_key


@pytest.mark.parametrize(
    "ordered",
    [
        ["demo_2", "demo_10"],
        ["action.2", "action.10"],
        ["a1.png", "A2.png", "a3.png"],
        ["1.png", "1-b.png", "2.jpg", "10.png"],
        ["01.png", "1.png"],
        ["task2/episode_10.hdf5", "task10/episode_2.hdf5"],
    ],
)
def test_natural_order(ordered):
    assert sorted(reversed(ordered), key=natural_key) == ordered
