"""Writes tests/data/pixels: small videos, and the RGB that the `ffmpeg` command makes of them.

PyAV takes no part, so the stored pixels can judge each of its versions. Made with FFmpeg 5.1.
"""

import re
import subprocess
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent / "pixels"
HEIGHT, WIDTH = 16, 32
X264 = "-c:v libx264 -bsf:v filter_units=remove_types=6"
BT709, FULL = "-colorspace bt709", "-color_range pc"
TAGGED = {
    "untagged.mp4": f"{X264} -pix_fmt yuv420p",
    "bt601_full.mp4": f"{X264} -pix_fmt yuv420p -colorspace bt470bg {FULL}",
    "bt601.mp4": f"{X264} -pix_fmt yuv420p -colorspace bt470bg",
    "bt709.mp4": f"{X264} -pix_fmt yuv420p {BT709}",
    "bt709_full.mp4": f"{X264} -pix_fmt yuv420p {BT709} {FULL}",
    "bt709_full.webm": f"-c:v libvpx-vp9 -pix_fmt yuv420p {BT709} {FULL}",
    "bt709_444.mp4": f"{X264} -pix_fmt yuv444p {BT709}",
    "bt709_log.mp4": f"{X264} -pix_fmt yuv420p {BT709} -color_trc log100",
    "bt2020_10bit.mp4": f"{X264} -pix_fmt yuv420p10le -colorspace bt2020nc -color_trc smpte2084",
    "smpte240m.mp4": f"{X264} -pix_fmt yuv422p -colorspace smpte240m",
    "jpeg.avi": "-c:v mjpeg -pix_fmt yuvj420p",
    "gray.mkv": "-c:v ffv1 -pix_fmt gray",
}


def ffmpeg(arguments, data=None):
    command = ["ffmpeg", "-v", "error", "-y", *arguments.split()]
    return subprocess.run(command, input=data, stdout=subprocess.PIPE, check=True).stdout


def encode(frames, options, source="rgb24"):
    raw = f"-f rawvideo -pix_fmt {source} -s {WIDTH}x{HEIGHT} -r 10 -i -"
    return ffmpeg(f"{raw} -fflags +bitexact {options}", b"".join(map(bytes, frames)))


def ramps(count):
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    ramp = np.stack([x * 8, y * 16, 255 - x * 8], axis=-1).astype("u1")
    return [np.roll(ramp, 2 * number, axis=1) for number in range(count)]


def without_usability_info(stream):
    """Cut a Main-profile SPS short, so that it no longer says how far pictures are reordered."""
    sps = re.search(b"\0\0\1\x67(.*?)\0\0\0?\1", stream, re.DOTALL)[1]
    bits, at = "".join(f"{byte:08b}" for byte in sps), 24
    for field in "eeeeefeefff":  # Exp-Golomb numbers and flags, up to the one for the VUI.
        at += 1 if field == "f" else 2 * bits[at:].index("1") + 1
    bits = (bits[:at] + "01").ljust((at + 9) // 8 * 8, "0")
    return stream.replace(sps, int(bits, 2).to_bytes(len(bits) // 8))


def main():
    for name, options in TAGGED.items():
        encode(ramps(2), f"{options} {FOLDER / name}")

    indices = np.arange(HEIGHT * WIDTH).astype("u1").tobytes()
    palettes = np.random.default_rng(0).integers(256, size=(2, 256, 4), dtype="u1")
    palettes[..., 3] = 255
    frames = [indices + palettes[number // 2].tobytes() for number in range(4)]
    encode(frames, f"-c:v rawvideo {FOLDER / 'palette_changes.avi'}", "pal8")

    # The second half has parameter sets of its own, which are in no packet.
    first, second = (
        encode(half, f"{X264} -pix_fmt yuv420p -bf 0 {options} -f flv -flvflags no_metadata -")
        for half, options in [(ramps(6)[:3], "-coder 1"), (ramps(6)[3:], "-coder 0")]
    )
    tags, at = bytearray(second[13:]), 0
    while at < len(tags):
        tags[at + 4 : at + 7] = (int.from_bytes(tags[at + 4 : at + 7]) + 300).to_bytes(3)
        at += int.from_bytes(tags[at + 1 : at + 4]) + 15
    (FOLDER / "new_extradata.flv").write_bytes(first + tags)

    pyramid = "-profile:v main -g 8 -bf 3 -b_strategy 0 -sc_threshold 0"
    stream = encode(ramps(16), f"{X264} -pix_fmt yuv420p {pyramid} -f h264 -")
    (FOLDER / "reordering_unstated.h264").write_bytes(without_usability_info(stream))

    expected = {}
    for path in sorted(set(FOLDER.iterdir()) - {FOLDER / "expected.npz"}):
        rgb = ffmpeg(f"-i {path} -fps_mode passthrough -f rawvideo -pix_fmt rgb24 -")
        frames = np.frombuffer(rgb, "u1").reshape(-1, HEIGHT, WIDTH, 3)
        expected[path.name] = frames.transpose(0, 3, 1, 2)
    np.savez_compressed(FOLDER / "expected.npz", **expected)


if __name__ == "__main__":
    main()
