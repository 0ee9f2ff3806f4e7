/* Decodes packets, for heap.c and loop.c. packets.py describes the format.
 *
 * Nothing here trusts a packet: a function returns 0 for one that does not fit. */

#include <stdint.h>
#include <string.h>

enum { PACKET_KEY = 0x80, PACKET_LZ4 = 0x40, PACKET_TABLE = 0x3F, WORD = 8 };

typedef int (*Decompress)(const void *from, void *to, int size, int room);

static inline uint64_t load_word(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, WORD);
    return word;
}

/* A change begins with a bit for each word of the frame, padded to whole words. */
static inline int64_t mask_bytes(int64_t size) { return (size + 64 * WORD - 1) / (64 * WORD) * WORD; }

static inline int64_t longest_change(int64_t size) { return mask_bytes(size) + size + WORD; }

static inline int unpack_key(Decompress decompress, const uint8_t *packet, int64_t length,
                             uint8_t *frame, int64_t size) {
    if (packet[0] & PACKET_LZ4) return decompress(packet + 1, frame, length - 1, size) == size;
    if (length - 1 != size) return 0;
    memcpy(frame, packet + 1, size);
    return 1;
}

/* `frame` holds the keyframe already. `scratch` has room for the longest change. */
static inline int unpack_change(Decompress decompress, const uint8_t *packet, int64_t length,
                                uint8_t *restrict frame, int64_t size, uint8_t *scratch) {
    const uint8_t *mask = packet + 1;
    length -= 1;
    if (packet[0] & PACKET_LZ4) {
        length = decompress(mask, scratch, length, longest_change(size));
        mask = scratch;
    }
    int64_t masks = mask_bytes(size), next = masks;
    if (length < masks) return 0;
    for (int64_t group = 0; group < masks; group += WORD) {
        for (uint64_t bits = load_word(mask + group); bits; bits &= bits - 1, next += WORD) {
            int64_t at = group * 64 + __builtin_ctzll(bits) * WORD;
            if (next + WORD > length || at >= size) return 0;
            if (at + WORD <= size) memcpy(frame + at, mask + next, WORD);
            else memcpy(frame + at, mask + next, size - at);
        }
    }
    return next == length;
}
