"""Files that were cut without encoding, so that their first frames have negative timestamps."""

import av
import pytest

from tests.miswritten import ENCODINGS
from tests.numbered import X264, numbers, play, write_video
from tests.references import VideoClipRef

CODINGS = {
    **ENCODINGS,
    "h264 with open GOPs": ("libx264", X264 | {"x264-params": "open-gop=1"}),
    "mpeg4 with B-frames": ("mpeg4", ENCODINGS["mpeg4"][1] | {"bf": "2"}),
}


def cut(source, target, dropped, zero):
    """Drop the first packets, and start the edit list `zero` frames after the first one left."""
    with av.open(str(source)) as old, av.open(str(target), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0], opaque=True)
        packets = [packet for packet in old.demux(video=0) if packet.size]
        if dropped == "a group":
            dropped = [at for at, packet in enumerate(packets) if packet.is_keyframe][1]
        shift = packets[dropped].pts + round(zero / 30 / packets[0].time_base)
        for packet in packets[dropped:]:
            packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
            new.mux(packet)
    return target


@pytest.mark.parametrize("name", CODINGS)
def test_frames_are_those_that_ffmpeg_shows(tmp_path, name):
    codec, options = CODINGS[name]
    whole = write_video(tmp_path / "a.mp4", range(40), codec=codec, options=options, size=(64, 64))
    # After 5 packets, the file has no keyframe before its edit list starts.
    for at, case in enumerate([(0, 9), ("a group", 0), ("a group", 2), (5, 14)]):
        path = cut(whole, tmp_path / f"{at}.mp4", *case)
        if case[0] == 5 and name in ("av1", "vp9"):  # Their decoders raise until a keyframe.
            expected = list(range(19, 40))
        else:
            expected = numbers(play(path))
        ref = VideoClipRef.from_file(path)

        assert numbers(ref.decode()) == expected, case
        assert numbers(ref[0].decode()) == expected[0], case
