"""Rewrites videos so that their containers misdescribe them."""

import struct

import av

from tests.numbered import X264

X265 = "log-level=none:pools=none:frame-threads=1:keyint=12:min-keyint=12:scenecut=0:b-adapt=0"
# Each has a keyframe every 12 frames.
ENCODINGS = {
    "h264": ("libx264", X264 | {"bf": "0"}),
    "h264 with B-frames": ("libx264", X264),
    "hevc": ("libx265", {"x265-params": f"{X265}:bframes=0:open-gop=0", "preset": "ultrafast"}),
    "hevc with open GOPs": ("libx265", {"x265-params": f"{X265}:bframes=3", "preset": "ultrafast"}),
    "av1": ("libsvtav1", {"g": "12", "preset": "12"}),
    "vp9": ("libvpx-vp9", {"g": "12", "cpu-used": "8", "deadline": "realtime"}),
    "mpeg4": ("mpeg4", {"g": "12", "qmax": "3", "sc_threshold": "1000000000"}),
}


def list_keyframes(path, choose):
    """Have an MP4 list `choose(listed)`, which is no longer. With None, it lists every sample."""
    data = bytearray(path.read_bytes())
    at = data.rindex(b"stss")
    (count,) = struct.unpack_from(">I", data, at + 8)
    chosen = choose([n - 1 for n in struct.unpack_from(f">{count}I", data, at + 12)])
    if chosen is None:
        data[at : at + 4] = b"free"
    else:
        struct.pack_into(
            f">{len(chosen) + 1}I", data, at + 8, len(chosen), *(n + 1 for n in chosen)
        )
    path.write_bytes(data)


def show_only(path, start, stop):
    """Trim an MP4 of 30 frames per second by its edit list, as a phone does."""
    data = bytearray(path.read_bytes())
    (timescale,) = struct.unpack_from(">I", data, data.rindex(b"mdhd") + 16)
    (movie_scale,) = struct.unpack_from(">I", data, data.rindex(b"mvhd") + 16)
    at = data.rindex(b"elst") + 12
    _, first = struct.unpack_from(">II", data, at)
    duration = (stop - start) * movie_scale // 30
    struct.pack_into(">II", data, at, duration, first + start * timescale // 30)
    path.write_bytes(data)


def rewrite(source, target, edit):
    """Remux, with `edit(number, data, key)` giving each packet's new data and keyframe flag."""
    with av.open(str(source)) as old, av.open(str(target), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0], opaque=True)
        for number, packet in enumerate(p for p in old.demux(video=0) if p.size):
            data, key = edit(number, bytes(packet), packet.is_keyframe)
            made = av.Packet(data)
            made.pts, made.dts, made.duration = packet.pts, packet.dts, packet.duration
            made.is_keyframe, made.time_base, made.stream = key, packet.time_base, stream
            new.mux(made)
    return target
