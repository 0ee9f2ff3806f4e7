import warnings

import torch
from torch.utils.data import DataLoader

from lazyclip import DecodeVideoTransform
from tests.numbered import numbers


def decode_in_workers(steps, context, workers=2):
    """The numbers that the steps' frames show, as DataLoader workers decode them."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(fork|worker processes)")
        loader = DataLoader(
            steps,
            batch_size=30,
            num_workers=workers,
            collate_fn=DecodeVideoTransform(in_keys=["frame"]),
            multiprocessing_context=context,
            timeout=120,
        )
        return numbers(torch.cat([batch["frame"] for batch in loader]))
