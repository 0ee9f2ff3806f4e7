"""How holds-v1 to -v3 were made, each by its release, in /srv/run. Never run it on them.

Four jobs share a folder, and their process is killed. Each has frames from its own hundred.
"""

import os
import signal
import socket

import torch
from torchrl.data import LazyMemmapStorage

from tests._torchrl.recorder.rollouts import buffer, rollout

RUN = "/srv/run"
socket.gethostname = lambda: "trainer"


def job(first, storage=None):
    rb, recorder = buffer(f"{RUN}/videos", 6, storage=storage, segment_frames=32)
    rb.extend(rollout([6], first))
    return rb, recorder


saver, recorder = job(0)
recorder.prune_with(saver)
for name, first in ("older", 20), ("newer", 40):
    torch.save(saver.state_dict(), f"{RUN}/{name}.pt")
    if name == "older" and hasattr(recorder, "keep_checkpoint"):
        recorder.keep_checkpoint(f"{RUN}/older.pt")
    recorder.close()
    saver.extend(rollout([6], first))

mapped, its_recorder = job(100, LazyMemmapStorage(6, scratch_dir=f"{RUN}/rows"))
its_recorder.prune_with(mapped)

lender, _ = job(200)
torch.save(lender.state_dict(), f"{RUN}/lender.pt")
borrower, _ = job(300)
borrower.extend(lender.storage[:].clone())
torch.save(borrower.storage[:].clone(), f"{RUN}/borrowed.pt")
os.kill(os.getpid(), signal.SIGKILL)
