"""How checkpoints-v1 to -v3 were made, each by its release, in /srv/run. Never run it on them.

Each kind of checkpoint holds a full ring of 6 steps, whose frames count from its own hundred.
Version 3 carries its frames, so its folder of videos was deleted afterwards.
"""

import pickle
import socket

import torch
from torchrl.checkpoint import Checkpoint
from torchrl.data import LazyStackStorage

from tests._torchrl.recorder.rollouts import buffer, rollout

RUN = "/srv/run"
socket.gethostname = lambda: "trainer"


def job(first, storage=None):
    rb, recorder = buffer(f"{RUN}/videos", 6, storage=storage, segment_frames=8)
    recorder.prune_with(rb)
    rb.extend(rollout([4, 9], first)[:5])
    rb.extend(rollout([4, 9], first)[5:10])
    return rb


job(0).dumps(f"{RUN}/dumps")
torch.save(job(100).state_dict(), f"{RUN}/state.pt")
torch.save(job(200, LazyStackStorage(6)).state_dict(), f"{RUN}/list.pt")
with open(f"{RUN}/buffer.pkl", "wb") as file:
    pickle.dump(job(300), file)
Checkpoint(format="archive", buffer=job(400)).save(f"{RUN}/archive.zip")
