"""What FFmpeg does not say about a container: why it won't open, and whether it is cut off."""

from __future__ import annotations

from lazyclip._index import mp4
from lazyclip._io.source import ByteSource
from lazyclip.errors import InvalidVideoError

_SEGMENT, _CLUSTER, _BLOCK_GROUP = 0x18538067, 0x1F43B675, 0xA0
_BLOCKS = (0xA1, 0xA3)
_TS_PACKET = 188
# Enough for any real tail; it bounds the reads that a malformed one causes.
_MAX_STEPS = 100_000


def refuse_non_video(source: ByteSource) -> None:
    """Name the usual things that sit where a video should be."""
    head = source.read(0, 64) if source.stamp().size else b""
    if not head:
        cause = "is empty (0 bytes). Record, copy or download it again"
    elif head.startswith(b"version https://git-lfs"):
        cause = "is a Git LFS pointer, not the video itself. Run `git lfs pull`"
    elif head.lstrip(b"\xef\xbb\xbf").startswith((b"#EXTM3U", b"ffconcat")):
        cause = "is a playlist. Give the files that it lists, or join them with ffmpeg"
    else:
        return
    raise InvalidVideoError(f"{source.name} {cause}.")


def unreadable(source: ByteSource, detail: str) -> InvalidVideoError:
    if source.read(4, 4) == b"ftyp" and mp4.movie_span(source) is None:
        return InvalidVideoError(
            f"{source.name} is an MP4 without its index (the moov box): the recording or the "
            "copy did not finish. Copy it again, or rebuild it with a tool such as untrunc."
        )
    return InvalidVideoError(
        f"{source.name} is not a video that FFmpeg can read ({detail}). "
        "Check the path, and that the file plays."
    )


def flv_descriptions(source: ByteSource) -> int:
    """How many different sets of codec parameters the video of an FLV file has."""
    found = set()
    with source.open() as file:
        is_flv = file.read(13).startswith(b"FLV")
        while is_flv and len(header := file.read(11)) == 11:
            body = file.read(int.from_bytes(header[1:4], "big") + 4).ljust(2)
            # A sequence header, in the enhanced layout or in H.264's own.
            starts = body[0] & 0x8F == 0x80 or (body[0] & 0x8F == 7 and not body[1])
            if header[0] == 9 and starts:
                found.add(body[5:])
    return len(found)


def _ebml_element(source: ByteSource, position: int) -> tuple[int, int, int | None] | None:
    """An element's id, the start of its content and its length, unless its header is bad."""
    data = source.read(position, 12)
    id_bytes = 9 - data[0].bit_length() if data else 9
    if len(data) <= id_bytes or id_bytes > 4 or not data[id_bytes]:
        return None
    size_bytes = 9 - data[id_bytes].bit_length()
    if len(data) < id_bytes + size_bytes:
        return None
    mask = (1 << 7 * size_bytes) - 1
    length = int.from_bytes(data[id_bytes : id_bytes + size_bytes], "big") & mask
    start = position + id_bytes + size_bytes
    return int.from_bytes(data[:id_bytes], "big"), start, None if length == mask else length


def matroska_is_cut(source: ByteSource, size: int) -> bool:
    position = 0
    for _ in range(_MAX_STEPS):
        if position >= size:
            break
        element = _ebml_element(source, position)
        if element is None:
            return position + 12 > size or not any(source.read(size - 12, 12))
        kind, start, length = element
        if length is None:  # Written as a stream, so only its children have lengths.
            position = start
        elif kind == _SEGMENT and length:
            return start + length > size
        else:
            position = start + length
            if position > size:
                return kind == _CLUSTER or kind < 0x100
    return False


def matroska_leads_to(source: ByteSource, position: int, payload: int) -> bool:
    """Whether well-formed elements run from `position` to the block that holds `payload`."""
    for _ in range(_MAX_STEPS):
        element = _ebml_element(source, position) if position < payload else None
        if element is None:
            break
        kind, start, length = element
        if kind in (_SEGMENT, _CLUSTER, _BLOCK_GROUP) or length is None:
            position = start
        else:
            position = start + length
            if position > payload:
                return kind in _BLOCKS and payload - start < 64
    return False


def transport_stream_is_whole(source: ByteSource, start: int, stop: int) -> bool:
    """Whether each TS packet between two frames' positions starts with its sync byte."""
    data = source.read(start, min(max(0, stop - start), 16 << 20))
    return any(set(data[at::stride]) <= {0x47} for at, stride in ((0, 188), (0, 192), (4, 192)))


def transport_stream_ending(source: ByteSource, size: int, pid: int) -> tuple[bool, bool]:
    """Whether the file stops inside a TS packet, and whether that cuts the last frame."""
    tail = source.read(max(0, size - 256 * _TS_PACKET), min(size, 256 * _TS_PACKET))
    for stride in (_TS_PACKET, _TS_PACKET + 4):  # Blu-ray puts a timestamp before each.
        phase = next((at for at in range(stride) if set(tail[at::stride]) == {0x47}), None)
        if phase is not None:
            break
    else:
        return False, False
    packets = [tail[at : at + _TS_PACKET] for at in range(phase, len(tail), stride)]
    if len(packets[-1]) == _TS_PACKET:
        return False, False
    for packet in reversed(packets):
        if len(packet) >= 4 and int.from_bytes(packet[1:3], "big") & 0x1FFF == pid:
            if len(packet) < _TS_PACKET:
                return True, not packet[1] & 0x40  # Harmless if it starts a new frame.
            return True, not packet[3] & 0x20  # A frame's last packet is padded.
    return True, False
