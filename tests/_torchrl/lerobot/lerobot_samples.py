"""The two datasets that LeRobot wrote, and the means to change copies of them."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

from tests.numbered import TESTS

DATA = TESTS / "data" / "lerobot"
TOP, WRIST = ("observation", "image", "top"), ("observation", "image", "wrist")
TOP_NAME, WRIST_NAME = "observation.images.top", "observation.images.wrist"
LENGTHS = [37, 20, 58, 29, 45, 51]
STARTS = [0, 37, 57, 115, 144, 189, 240]
EPISODES_30 = "meta/episodes/chunk-000/file-000.parquet"


def shown(frames):
    """Like `numbered.numbers`, but LeRobot's default quality leaves some white cells grey."""
    gray = frames.float().mean(-3).reshape(-1, *frames.shape[-2:])
    cells = torch.nn.functional.adaptive_avg_pool2d(gray, 4).flatten(1)[:, :12]
    return ((cells > 127) << torch.arange(12)).sum(-1).view(frames.shape[:-3]).tolist()


def rows_of(*episodes):
    return [row for episode in episodes for row in range(STARTS[episode], STARTS[episode + 1])]


def edit_info(root, change):
    path = root / "meta/info.json"
    info = json.loads(path.read_text())
    change(info)
    path.write_text(json.dumps(info))


def edit_table(path, change, **options):
    pq.write_table(change(pq.read_table(path)), path, **options)


def set_column(path, name, values, **options):
    """Replace or add a column. `values` may be a function of the table."""

    def change(table):
        column = values(table) if callable(values) else values
        rest = table.drop_columns([name] if name in table.column_names else [])
        return rest.append_column(name, column if hasattr(column, "type") else pa.array(column))

    edit_table(path, change, **options)


def data_files(root):
    return sorted(root.glob("data/*/*.parquet"))


def cell(pixels, kind="png"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return {"bytes": file.getvalue(), "path": f"frame.{kind}"}


def add_feature(root, name, dtype, value_of, *, info=None, **options):
    """Give each row the value that `value_of` returns for its global index."""
    for path in data_files(root):
        set_column(path, name, lambda t: list(map(value_of, t["index"].to_pylist())), **options)
    feature = {"dtype": dtype, "shape": [1], "names": None, "info": info}
    edit_info(root, lambda whole: whole["features"].update({name: feature}))
