import pytest

from lazyclip._frames import heap


@pytest.fixture(params=["C", "Python"])
def either_heap(request, monkeypatch):
    assert not isinstance(heap._native(), str), heap._native()
    if request.param == "Python":
        monkeypatch.setattr(heap, "_native", lambda: heap.FrameHeap)
    return request.param
