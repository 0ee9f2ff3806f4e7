"""An epoch over URLs."""

from lazyclip import PooledLoader
from tests._torchrl.pool.pooling import FRAME, buffer_of, epoch, flat, transitions
from tests.numbered import numbers


def test_an_epoch_fetches_little_more_than_each_byte_once(server):
    buffer = buffer_of(transitions([server.url(f"{k}.mp4") for k in range(3)]))
    loader = PooledLoader(buffer, pool_bytes=2000 * FRAME)
    server.take()
    batches = epoch(loader)

    assert server.take()[1] < 1.2 * sum(path.stat().st_size for path in server.folder.iterdir())
    assert sorted(flat(batches)) == list(range(117))
    assert all(numbers(batch["frame"]) == batch["number"].tolist() for batch in batches)
