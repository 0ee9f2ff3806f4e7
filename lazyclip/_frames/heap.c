/* The native FrameHeap. heap.py has the same class in Python, and says what each method does.
 *
 * Every call keeps the GIL. So it is atomic to other threads and to a fork, and all heaps can
 * share one cache and one set of scratch buffers. LZ4's functions come from the lz4 package. */

#include <patchlevel.h>
#if PY_VERSION_HEX >= 0x030B0000  /* Before that, the stable ABI has no Py_buffer. */
#define Py_LIMITED_API 0x030B0000
#endif
#include <Python.h>
#include <stdlib.h>

#include "packets.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Packets are little-endian. The Python heap serves on this machine."
#endif

enum { MOST_TABLES = 8, LOOKUP_SLOTS = 2048, CACHED_FRAMES = 16, MOST_DEPTH = 64, MOST_ARRAYS = 4 };
enum { LONGEST_FRAME = 1 << 30, MALLOC_OVERHEAD = 16, KEYFRAME_INTERVAL = 128, ACCELERATION = 4 };

static struct {
    int (*compress)(const void *from, void *to, int size, int room, int acceleration);
    Decompress decompress;
} lz4;
static PyObject *damaged_error;

/* How many packets depend on a keyframe, itself included, and their bytes. */
typedef struct { uint32_t count; float bytes; } Spent;
/* What a sequence of packets remembers: its keyframe's id, or 0. */
typedef struct { uint32_t key; Spent spent; } Sequence;

typedef struct {
    uint8_t *packet;  /* NULL if the id is free. */
    uint32_t length, hash, references;
    uint32_t key;   /* The keyframe that it is a change of, or 0. */
    uint32_t next;  /* In its bucket, or among the free ids. */
    Spent spent;
} Frame;

typedef struct {
    PyObject_HEAD
    int64_t size, item, table_count, packet_bytes;
    int compresses, last_table;
    uint8_t *tables;
    uint8_t *lookup;  /* For each table, a hash table from a sample to its place. Made on demand. */
    Frame *frames;    /* By id. Id 0 is the frame of zeros, and is not stored. */
    uint32_t *buckets, bucket_count, ids, room, live, first_free;
} Heap;

/* ---- Scratch memory, and the frames that were decoded last ---- */

typedef struct { uint8_t *data; int64_t size; } Buffer;
typedef struct { Buffer buffer; const Heap *heap; uint32_t id; uint64_t used; } Cached;

static Buffer narrowed, change, encoded, unstacked;
static Cached cache[CACHED_FRAMES];
static uint64_t cache_clock;

static uint8_t *reserve(Buffer *buffer, int64_t size) {
    if (buffer->size < size || !buffer->data) {
        free(buffer->data);
        buffer->data = malloc(size + 1);
        buffer->size = buffer->data ? size : 0;
        if (!buffer->data) PyErr_NoMemory();
    }
    return buffer->data;
}

static uint8_t *cached(const Heap *heap, uint32_t id) {
    for (Cached *entry = cache; entry < cache + CACHED_FRAMES; entry++)
        if (entry->id == id && entry->heap == heap) {
            entry->used = ++cache_clock;
            return entry->buffer.data;
        }
    return NULL;
}

/* Room for a frame, in place of the least recently used. */
static uint8_t *cache_room(const Heap *heap, uint32_t id, int64_t size) {
    Cached *oldest = cache;
    for (Cached *entry = cache; entry < cache + CACHED_FRAMES; entry++)
        if (entry->used < oldest->used) oldest = entry;
    oldest->heap = reserve(&oldest->buffer, size) ? heap : NULL;
    oldest->id = id, oldest->used = ++cache_clock;
    return oldest->buffer.data;
}

static void uncache(const Heap *heap, uint32_t id) {
    for (Cached *entry = cache; entry < cache + CACHED_FRAMES; entry++)
        if (entry->heap == heap && entry->id == id) entry->heap = NULL, entry->used = 0;
}

/* ---- Tables: samples that are one of 256 values are stored as a byte each ---- */

static int64_t stored_size(const Heap *heap, int table) {
    return table ? heap->size / heap->item : heap->size;
}

static const uint8_t *values_of(const Heap *heap, int table) {
    return heap->tables + (table - 1) * 256 * heap->item;
}

static inline uint64_t sample_at(const uint8_t *samples, int64_t i, int item) {
    uint64_t sample = 0;
    memcpy(&sample, samples + i * item, item);
    return sample;
}

static inline unsigned slot_of(uint64_t sample) { return sample * 0x9E3779B97F4A7C15u >> 53; }

static int make_lookup(Heap *heap) {
    if (!(heap->lookup = calloc(heap->table_count, LOOKUP_SLOTS))) return PyErr_NoMemory(), 0;
    for (int table = 1; table <= heap->table_count; table++) {
        uint8_t *lookup = heap->lookup + (table - 1) * LOOKUP_SLOTS;
        for (int place = 1; place < 256; place++) {  /* An empty slot stands for place 0. */
            unsigned slot = slot_of(sample_at(values_of(heap, table), place, heap->item));
            while (lookup[slot]) slot = (slot + 1) % LOOKUP_SLOTS;
            lookup[slot] = place;
        }
    }
    return 1;
}

static inline int narrow_as(const Heap *heap, int table, const uint8_t *from, uint8_t *to, int item) {
    const uint8_t *values = values_of(heap, table), *lookup = heap->lookup + (table - 1) * LOOKUP_SLOTS;
    for (int64_t i = 0, count = heap->size / item; i < count; i++) {
        uint64_t sample = sample_at(from, i, item);
        unsigned slot = slot_of(sample);
        for (; sample_at(values, lookup[slot], item) != sample; slot = (slot + 1) % LOOKUP_SLOTS)
            if (!lookup[slot]) return 0;
        to[i] = lookup[slot];
    }
    return 1;
}

/* The table that holds all of a frame's samples, or 0. Their places go to `to`. */
static int narrow(Heap *heap, const uint8_t *from, uint8_t *to) {
    for (int tried = 0; tried < heap->table_count; tried++) {
        int table = (heap->last_table + tried) % heap->table_count + 1;
        /* With a constant size, each sample is one move. */
        int fits = heap->item == 4   ? narrow_as(heap, table, from, to, 4)
                   : heap->item == 2 ? narrow_as(heap, table, from, to, 2)
                                     : narrow_as(heap, table, from, to, 8);
        if (fits) return heap->last_table = table - 1, table;
    }
    return 0;
}

static void widen(const Heap *heap, int table, const uint8_t *from, uint8_t *restrict to) {
    const uint8_t *values = values_of(heap, table);
    int64_t count = heap->size / heap->item;
    if (heap->item == 4) for (int64_t i = 0; i < count; i++) memcpy(to + 4 * i, values + 4 * from[i], 4);
    if (heap->item == 2) for (int64_t i = 0; i < count; i++) memcpy(to + 2 * i, values + 2 * from[i], 2);
    if (heap->item == 8) for (int64_t i = 0; i < count; i++) memcpy(to + 8 * i, values + 8 * from[i], 8);
}

/* ---- Decoding ---- */

static int is_live(const Heap *heap, uint32_t id) { return id < heap->ids && heap->frames[id].packet; }

static int table_of(const Heap *heap, uint32_t id) { return heap->frames[id].packet[0] & PACKET_TABLE; }

static int damaged(void) {
    PyErr_SetString(damaged_error, "A compressed frame is damaged. Load another copy.");
    return 0;
}

static const uint8_t *stored_bytes(const Heap *heap, uint32_t id);

/* Write a frame as it is stored: as places in its table, if it has one. */
static int decode(const Heap *heap, uint32_t id, uint8_t *to) {
    const Frame *frame = &heap->frames[id];
    int64_t size = stored_size(heap, table_of(heap, id));
    if (!frame->key)
        return unpack_key(lz4.decompress, frame->packet, frame->length, to, size) || damaged();
    const uint8_t *key = stored_bytes(heap, frame->key);
    if (!key || !reserve(&change, longest_change(size))) return 0;
    memcpy(to, key, size);
    return unpack_change(lz4.decompress, frame->packet, frame->length, to, size, change.data) || damaged();
}

/* The same without a copy. It is valid until several more frames have been decoded. */
static const uint8_t *stored_bytes(const Heap *heap, uint32_t id) {
    const Frame *frame = &heap->frames[id];
    int64_t size = stored_size(heap, table_of(heap, id));
    if (!frame->key && !(frame->packet[0] & PACKET_LZ4) && frame->length == size + 1)
        return frame->packet + 1;
    uint8_t *data = cached(heap, id);
    if (data) return data;
    if (frame->key) cached(heap, frame->key);  /* So that the room is not its keyframe's. */
    if (!(data = cache_room(heap, id, size))) return NULL;
    if (decode(heap, id, data)) return data;
    uncache(heap, id);
    return NULL;
}

static int read_frame(const Heap *heap, uint32_t id, uint8_t *to) {
    if (!id) return memset(to, 0, heap->size), 1;
    if (!is_live(heap, id)) return damaged();
    const Frame *frame = &heap->frames[id];
    int table = table_of(heap, id);
    if (!table && (frame->key || frame->spent.count == 1)) return decode(heap, id, to);
    const uint8_t *stored = stored_bytes(heap, id);  /* The next frames may be changes of it. */
    if (stored && table) widen(heap, table, stored, to);
    else if (stored) memcpy(to, stored, heap->size);
    return stored != NULL;
}

/* ---- Encoding ---- */

/* Returns the change's length, or -1 if over half of the words differ. */
static int64_t write_change(const uint8_t *frame, const uint8_t *key, int64_t size, uint8_t *restrict to) {
    int64_t masks = mask_bytes(size), length = masks, words = size / WORD, word = 0;
    memset(to, 0, masks);
    for (; word < words; word += 8) {
        int count = words - word < 8 ? words - word : 8;
        const uint8_t *now = frame + word * WORD, *before = key + word * WORD;
        uint64_t differs = count < 8;
        if (count == 8)
            for (int i = 0; i < 8; i++) differs |= load_word(now + i * WORD) ^ load_word(before + i * WORD);
        if (!differs) continue;
        unsigned bits = 0;
        for (int i = 0; i < count; i++) {  /* With no branch to mispredict. */
            unsigned changed = load_word(now + i * WORD) != load_word(before + i * WORD);
            memcpy(to + length, now + i * WORD, WORD);
            bits |= changed << i, length += changed * WORD;
        }
        to[word / 8] = bits;
        if (length - masks > size / 2) return -1;
    }
    int64_t whole = words * WORD;
    if (memcmp(frame + whole, key + whole, size - whole)) {
        to[words / 8] |= 1 << words % 8;
        memset(to + length, 0, WORD);
        memcpy(to + length, frame + whole, size - whole);
        length += WORD;
    }
    return length - masks > size / 2 ? -1 : length;
}

/* Write a packet to `encoded`, and return its length. */
static int64_t write_packet(int head, const uint8_t *body, int64_t size, int compress) {
    if (!reserve(&encoded, size + size / 255 + 32)) return -1;
    /* With less room than its worst case, LZ4 is slower. */
    int64_t length = compress ? lz4.compress(body, encoded.data + 1, size, size + size / 255 + 16, ACCELERATION) : 0;
    int pays = length > 0 && length <= size - size / 8;
    if (!pays) memcpy(encoded.data + 1, body, length = size);
    encoded.data[0] = head | (pays ? PACKET_LZ4 : 0);
    return length + 1;
}

/* A change of the keyframe `key` if that pays, and then `spent` is updated. Or else a keyframe. */
static int64_t encode(const Heap *heap, const uint8_t *frame, int table, uint32_t key, Spent *spent,
                      uint32_t interval) {
    int64_t size = stored_size(heap, table), length = -1;
    if (is_live(heap, key) && spent->count < interval && table_of(heap, key) == table) {
        const uint8_t *before = stored_bytes(heap, key);
        if (!before || !reserve(&change, longest_change(size))) return -1;
        length = write_change(frame, before, size, change.data);
    }
    if (length < 0) return write_packet(PACKET_KEY | table, frame, size, 1);
    length = write_packet(table, change.data, length, 1);
    /* Once a change is larger than the average so far, a new keyframe lowers that average. */
    int outgrown = (float)length * spent->count > spent->bytes;
    spent->count = outgrown ? UINT32_MAX : spent->count + 1;
    spent->bytes += length;
    return length;
}

/* ---- Finding, adding and freeing frames ---- */

static inline uint64_t mix(uint64_t a, uint64_t b) {
    __uint128_t product = (__uint128_t)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

/* Never 0, which marks a frame that is in no bucket. */
static uint32_t hash_of(const uint8_t *data, int64_t size) {
    static const uint64_t odd[4] = {0x9E3779B97F4A7C15u, 0xBF58476D1CE4E5B9u, 0x94D049BB133111EBu,
                                    0xD6E8FEB86659FD93u};
    uint64_t lanes[4] = {odd[3], odd[2], odd[1], odd[0]}, hash = size;
    int64_t at = 0;
    for (; at + 64 <= size; at += 64)
        for (int i = 0; i < 4; i++)
            lanes[i] = mix(load_word(data + at + 16 * i) ^ odd[i], load_word(data + at + 16 * i + WORD) ^ lanes[i]);
    for (int i = 0; i < 4; i++) hash = mix(hash ^ lanes[i], odd[i]);
    for (; at + WORD <= size; at += WORD) hash = mix(hash ^ load_word(data + at), odd[0]);
    for (; at < size; at++) hash = mix(hash ^ data[at], odd[1]);
    return (uint32_t)(hash >> 32) | 1u << 31;
}

static uint32_t *bucket_of(const Heap *heap, uint32_t hash) {
    return &heap->buckets[hash & (heap->bucket_count - 1)];
}

static void link_frame(Heap *heap, uint32_t id) {
    uint32_t *bucket = bucket_of(heap, heap->frames[id].hash);
    heap->frames[id].next = *bucket, *bucket = id;
}

/* Have room for `count` ids, and a bucket for each. */
static int grow(Heap *heap, int64_t count) {
    if (count <= heap->room) return 1;
    int64_t room = 16;
    while (room < count) room *= 2;
    Frame *frames = room <= 1u << 31 ? realloc(heap->frames, room * sizeof(Frame)) : NULL;
    if (frames) heap->frames = frames;
    uint32_t *buckets = frames ? calloc(room, sizeof *buckets) : NULL;
    if (!buckets) return PyErr_NoMemory(), 0;
    free(heap->buckets);
    heap->buckets = buckets, heap->bucket_count = heap->room = room;
    for (uint32_t id = 1; id < heap->ids; id++)
        if (frames[id].packet && frames[id].hash) link_frame(heap, id);
    return 1;
}

static int set_frame(Heap *heap, uint32_t id, const uint8_t *packet, int64_t length, uint32_t key) {
    uint8_t *copy = malloc(length);
    if (!copy) return PyErr_NoMemory(), 0;
    heap->frames[id] = (Frame){memcpy(copy, packet, length), length, .key = key, .spent = {1, length}};
    heap->live++, heap->packet_bytes += length + MALLOC_OVERHEAD;
    return 1;
}

static void free_frame(Heap *heap, uint32_t id) {
    Frame *frame = &heap->frames[id];
    if (frame->hash) {
        uint32_t *link = bucket_of(heap, frame->hash);
        while (*link != id) link = &heap->frames[*link].next;
        *link = frame->next;
    }
    uncache(heap, id);
    free(frame->packet);
    heap->live--, heap->packet_bytes -= frame->length + MALLOC_OVERHEAD;
    *frame = (Frame){.next = heap->first_free};
    heap->first_free = id;
}

static void release(Heap *heap, uint32_t id) {
    if (!is_live(heap, id) || --heap->frames[id].references) return;
    uint32_t key = heap->frames[id].key;
    free_frame(heap, id);
    release(heap, key);
}

/* The id of the frame with these very bytes, or 0. */
static uint32_t find(Heap *heap, const uint8_t *data, uint32_t hash) {
    for (uint32_t id = *bucket_of(heap, hash); id; id = heap->frames[id].next) {
        if (heap->frames[id].hash != hash) continue;
        const uint8_t *known = stored_bytes(heap, id);
        int table = table_of(heap, id);
        if (!known || (table && !reserve(&narrowed, heap->size))) return 0;
        if (table) widen(heap, table, known, narrowed.data);
        if (!memcmp(table ? narrowed.data : known, data, heap->size)) return id;
    }
    return 0;
}

static uint32_t key_of(const Heap *heap, uint32_t id) {
    return is_live(heap, id) ? heap->frames[id].key ? heap->frames[id].key : id : 0;
}

/* A frame's id, with one more reference, or 0 after an error. A new frame is a change of the
 * keyframe of `neighbour`, or else of `*latest`, if that pays. */
static uint32_t intern(Heap *heap, const uint8_t *data, uint32_t neighbour, uint32_t *latest) {
    uint32_t hash = hash_of(data, heap->size), id = find(heap, data, hash);
    if (id) return heap->frames[id].references++, id;
    if (PyErr_Occurred() || (!heap->first_free && !grow(heap, heap->ids + 1))) return 0;
    int table = 0;
    if (heap->table_count) {
        if (!reserve(&narrowed, heap->size) || (!heap->lookup && !make_lookup(heap))) return 0;
        if ((table = narrow(heap, data, narrowed.data))) data = narrowed.data;
    }
    uint32_t key = key_of(heap, neighbour);
    if (!key || heap->frames[key].spent.count >= KEYFRAME_INTERVAL) key = key_of(heap, *latest);
    int64_t size = stored_size(heap, table);
    int64_t length = heap->compresses
                         ? encode(heap, data, table, key, &heap->frames[key].spent, KEYFRAME_INTERVAL)
                         : write_packet(PACKET_KEY | table, data, size, 0);
    if (length < 0) return 0;
    if (encoded.data[0] & PACKET_KEY) key = 0;
    id = heap->first_free ? heap->first_free : heap->ids;
    uint32_t next_free = heap->first_free ? heap->frames[id].next : 0;
    if (!set_frame(heap, id, encoded.data, length, key)) return 0;
    heap->first_free = next_free, heap->ids += id == heap->ids;
    heap->frames[id].hash = hash, heap->frames[id].references = 1;
    link_frame(heap, id);
    if (key) heap->frames[key].references++;
    *latest = key ? key : id;
    if (encoded.data[0] != (PACKET_KEY | table)) {  /* The next stack will be compared with it. */
        uint8_t *room = cache_room(heap, id, size);
        if (room) memcpy(room, data, size);
        else PyErr_Clear();
    }
    return id;
}

/* ---- Stacks whose frames are interleaved, as with channels last ---- */

static inline void shuffle_as(uint8_t *restrict stack, uint8_t *restrict frames, int joining,
                              int64_t pieces, int64_t piece, int depth) {
    int64_t size = pieces * piece;
    if (joining) {
        for (int64_t i = 0; i < pieces; i++)
            for (int k = 0; k < depth; k++) memcpy(stack + (i * depth + k) * piece, frames + k * size + i * piece, piece);
    } else {
        for (int64_t i = 0; i < pieces; i++)
            for (int k = 0; k < depth; k++) memcpy(frames + k * size + i * piece, stack + (i * depth + k) * piece, piece);
    }
}

/* Copy between a stack and its frames. Constant sizes let the compiler use vectors or moves. */
static void shuffle(uint8_t *stack, uint8_t *frames, int joining, int64_t pieces, int64_t piece, int depth) {
    if (piece == 1 && depth == 4) shuffle_as(stack, frames, joining, pieces, 1, 4);
    else if (piece == 1) shuffle_as(stack, frames, joining, pieces, 1, depth);
    else if (piece == 3) shuffle_as(stack, frames, joining, pieces, 3, depth);
    else if (piece == 4) shuffle_as(stack, frames, joining, pieces, 4, depth);
    else if (piece == 12) shuffle_as(stack, frames, joining, pieces, 12, depth);
    else shuffle_as(stack, frames, joining, pieces, piece, depth);
}

/* ---- What Python calls ---- */

/* Observations, and the rows of a table of ids that they belong to. */
typedef struct { Py_buffer stacks, table; } Side;
typedef struct { Py_buffer positions; int depth; Py_ssize_t pieces; int64_t count; } Rows;

static int misused(void) {
    PyErr_SetString(PyExc_ValueError, "the arrays do not fit the heap, or each other");
    return 0;
}

static int fits(const Heap *heap, Rows *rows, const Side *side) {
    if (rows->depth < 1 || rows->depth > MOST_DEPTH || rows->pieces < 1 || heap->size % rows->pieces)
        return misused();
    int64_t table_rows = side->table.len / (4 * rows->depth);
    const int64_t *positions = rows->positions.buf;
    rows->count = positions ? rows->positions.len / 8 : table_rows;
    if (side->stacks.len % (heap->size * rows->depth) || (uintptr_t)side->table.buf % 4 ||
        side->stacks.len / (heap->size * rows->depth) != rows->count ||
        (rows->count && (uintptr_t)positions % 8)) return misused();
    for (int64_t i = 0; positions && i < rows->count; i++)
        if (positions[i] < 0 || positions[i] >= table_rows) return misused();
    return rows->pieces == 1 || reserve(&unstacked, heap->size * rows->depth);
}

static int64_t position_of(const Rows *rows, int64_t i) {
    return rows->positions.buf ? ((int64_t *)rows->positions.buf)[i] : i;
}

static int put_row(Heap *heap, const Rows *rows, uint8_t *stack, uint32_t *row, uint32_t *latest) {
    uint32_t ids[MOST_DEPTH];
    if (rows->pieces > 1) {
        shuffle(stack, unstacked.data, 0, rows->pieces, heap->size / rows->pieces, rows->depth);
        stack = unstacked.data;
    }
    for (int k = 0; k < rows->depth; k++) {
        if ((ids[k] = intern(heap, stack + k * heap->size, k ? ids[k - 1] : 0, latest))) continue;
        while (k--) release(heap, ids[k]);
        return 0;
    }
    for (int k = 0; k < rows->depth; k++) release(heap, row[k]), row[k] = ids[k];
    return 1;
}

static PyObject *finished(void) { return PyErr_Occurred() ? NULL : Py_BuildValue(""); }

static PyObject *put(Heap *heap, PyObject *arguments) {
    Side side;
    Rows rows;
    Py_buffer latest;
    if (!PyArg_ParseTuple(arguments, "y*w*z*inw*", &side.stacks, &side.table, &rows.positions,
                          &rows.depth, &rows.pieces, &latest)) return NULL;
    int64_t columns = latest.len / 4;
    int going = columns && (uintptr_t)latest.buf % 4 == 0 ? fits(heap, &rows, &side) : misused();
    for (int64_t i = 0; going && i < rows.count; i++) {
        int64_t position = position_of(&rows, i);
        going = put_row(heap, &rows, (uint8_t *)side.stacks.buf + i * rows.depth * heap->size,
                        (uint32_t *)side.table.buf + position * rows.depth,
                        (uint32_t *)latest.buf + position % columns);
    }
    PyBuffer_Release(&side.stacks), PyBuffer_Release(&side.table);
    PyBuffer_Release(&rows.positions), PyBuffer_Release(&latest);
    return finished();
}

/* Row `i` of each side. A frame that they have in common is decoded once. */
static int get_row(const Heap *heap, const Rows *rows, const Side *sides, int count, int64_t i) {
    uint32_t ids[MOST_ARRAYS * MOST_DEPTH];
    uint8_t *written[MOST_ARRAYS * MOST_DEPTH];
    int64_t stack_size = rows->depth * heap->size;
    for (int side = 0, done = 0; side < count; side++) {
        uint8_t *stack = (uint8_t *)sides[side].stacks.buf + i * stack_size;
        uint8_t *frames = rows->pieces > 1 ? unstacked.data + side * stack_size : stack;
        const uint32_t *row = (uint32_t *)sides[side].table.buf + position_of(rows, i) * rows->depth;
        for (int k = 0; k < rows->depth; k++, done++) {
            ids[done] = row[k], written[done] = frames + k * heap->size;
            int same = 0;
            while (ids[same] != row[k]) same++;
            if (same < done) memmove(written[done], written[same], heap->size);
            else if (!read_frame(heap, row[k], written[done])) return 0;
        }
        if (rows->pieces > 1) shuffle(stack, frames, 1, rows->pieces, heap->size / rows->pieces, rows->depth);
    }
    return 1;
}

/* Rows are scattered, and so are their frames and packets. Each stage fetches what the next needs. */
static void prefetch(const Heap *heap, const Rows *rows, const Side *side, int64_t i, int stage) {
    if (i >= rows->count) return;
    const uint32_t *row = (uint32_t *)side->table.buf + position_of(rows, i) * rows->depth;
    __builtin_prefetch(row);
    for (int k = 0; stage && k < rows->depth && row[k] < heap->ids; k++) {
        const Frame *frame = &heap->frames[row[k]];
        __builtin_prefetch(frame);
        if (stage == 1) continue;
        __builtin_prefetch(&heap->frames[frame->key]);
        if (stage == 3) frame = &heap->frames[frame->key];
        for (uint32_t at = 0; at < frame->length && at < 512; at += 64) __builtin_prefetch(frame->packet + at);
    }
}

static PyObject *get(Heap *heap, PyObject *arguments) {
    PyObject *pairs;
    Side sides[MOST_ARRAYS];
    Rows rows;
    if (!PyArg_ParseTuple(arguments, "O!z*in", &PyList_Type, &pairs, &rows.positions, &rows.depth,
                          &rows.pieces)) return NULL;
    int count = 0, going = (PyList_Size(pairs) && PyList_Size(pairs) <= MOST_ARRAYS) || misused();
    for (int64_t before = 0; going && count < PyList_Size(pairs); before = rows.count) {
        Side *side = &sides[count];
        going = PyArg_Parse(PyList_GetItem(pairs, count), "(w*y*)", &side->stacks, &side->table);
        count += going;
        going = going && fits(heap, &rows, side) && (count == 1 || rows.count == before || misused());
    }
    going = going && (rows.pieces == 1 || reserve(&unstacked, count * rows.depth * heap->size));
    for (int64_t i = 0; going && i < rows.count; i++) {
        for (int stage = 0; stage < 4; stage++)
            for (int side = 0; side < count; side++) prefetch(heap, &rows, &sides[side], i + 4 - stage, stage);
        going = get_row(heap, &rows, sides, count, i);
    }
    while (count--) PyBuffer_Release(&sides[count].stacks), PyBuffer_Release(&sides[count].table);
    PyBuffer_Release(&rows.positions);
    return finished();
}

static PyObject *pack_one(Heap *heap, long id, Sequence *sequence, uint32_t interval) {
    if (id < 0 || id > UINT32_MAX || !is_live(heap, id)) return misused(), NULL;
    const uint8_t *frame = stored_bytes(heap, id);
    int64_t length = frame ? encode(heap, frame, table_of(heap, id), sequence->key, &sequence->spent, interval) : -1;
    if (length < 0) return NULL;
    if (encoded.data[0] & PACKET_KEY) *sequence = (Sequence){id, {1, length}};
    return PyBytes_FromStringAndSize((char *)encoded.data, length);
}

static PyObject *pack(Heap *heap, PyObject *arguments) {
    PyObject *ids, *lanes;
    Py_buffer sequences;
    unsigned interval;
    if (!PyArg_ParseTuple(arguments, "O!O!w*I", &PyList_Type, &ids, &PyList_Type, &lanes, &sequences,
                          &interval)) return NULL;
    Py_ssize_t count = PyList_Size(ids);
    int fitting = (PyList_Size(lanes) == count && (uintptr_t)sequences.buf % 4 == 0) || misused();
    PyObject *packets = fitting ? PyList_New(count) : NULL;
    for (Py_ssize_t i = 0; packets && i < count; i++) {
        long id = PyLong_AsLong(PyList_GetItem(ids, i)), lane = PyLong_AsLong(PyList_GetItem(lanes, i));
        fitting = (lane >= 0 && lane < sequences.len / (long)sizeof(Sequence)) || misused();
        PyObject *packet = fitting ? pack_one(heap, id, (Sequence *)sequences.buf + lane, interval) : NULL;
        if (packet) PyList_SetItem(packets, i, packet);
        else Py_DecRef(packets), packets = NULL;
    }
    PyBuffer_Release(&sequences);
    return packets;
}

static PyObject *keep_only(Heap *heap, PyObject *tables) {
    Py_ssize_t count = PyList_Size(tables);
    uint32_t *references = count < 0 ? NULL : calloc(heap->ids, sizeof *references);
    if (!references) return count < 0 ? NULL : PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++) {
        Py_buffer table;
        if (PyObject_GetBuffer(PyList_GetItem(tables, i), &table, PyBUF_SIMPLE)) break;
        for (int64_t at = 0; at < table.len / 4; at++) {
            uint32_t id = sample_at(table.buf, at, 4);
            if (is_live(heap, id)) references[id]++;
            else if (id && !damaged()) break;
        }
        PyBuffer_Release(&table);
    }
    if (!PyErr_Occurred()) {
        for (uint32_t id = 1; id < heap->ids; id++)
            if (references[id] && heap->frames[id].key) references[heap->frames[id].key]++;
        for (uint32_t id = 1; id < heap->ids; id++) {
            heap->frames[id].references = references[id];
            if (!references[id] && heap->frames[id].packet) free_frame(heap, id);
        }
    }
    free(references);
    return finished();
}

static PyObject *dump(Heap *heap, PyObject *Py_UNUSED(nothing)) {
    int64_t listed = 8 * ((int64_t)heap->ids - 1);
    PyObject *index = PyBytes_FromStringAndSize(NULL, listed);
    PyObject *data = index ? PyBytes_FromStringAndSize(NULL, heap->packet_bytes - (int64_t)heap->live * MALLOC_OVERHEAD) : NULL;
    if (!data) return Py_DecRef(index), NULL;
    char *entry = PyBytes_AsString(index), *to = PyBytes_AsString(data);
    for (Frame *frame = heap->frames + 1; frame < heap->frames + heap->ids; frame++, entry += 8) {
        memcpy(entry, &frame->length, 4), memcpy(entry + 4, &frame->key, 4);
        if (frame->packet) to = (char *)memcpy(to, frame->packet, frame->length) + frame->length;
    }
    return Py_BuildValue("NN", index, data);
}

/* Whether each change has a keyframe with its table, so that decoding it ends. */
static int is_sound(const Heap *heap) {
    for (uint32_t id = 1; id < heap->ids; id++) {
        const Frame *frame = &heap->frames[id];
        if (!frame->packet) continue;
        if (table_of(heap, id) > heap->table_count || !(frame->packet[0] & PACKET_KEY) == !frame->key) return 0;
        if (frame->key && !(is_live(heap, frame->key) && !heap->frames[frame->key].key &&
                            table_of(heap, frame->key) == table_of(heap, id))) return 0;
    }
    return 1;
}

static PyObject *load(Heap *heap, PyObject *arguments) {
    PyObject *index, *data;
    if (!PyArg_ParseTuple(arguments, "SS", &index, &data)) return NULL;
    const uint8_t *entries = (void *)PyBytes_AsString(index), *from = (void *)PyBytes_AsString(data);
    int64_t count = PyBytes_Size(index) / 8, left = PyBytes_Size(data);
    int going = heap->ids == 1 ? grow(heap, count + 1) : misused();
    for (int64_t i = 0; going && i < count; i++) {
        int64_t length = sample_at(entries, 2 * i, 4);
        uint32_t id = heap->ids++;
        heap->frames[id] = (Frame){.next = heap->first_free};
        if (!length) heap->first_free = id;
        else if (length > left || length > INT32_MAX) going = damaged();
        else going = set_frame(heap, id, from, length, sample_at(entries, 2 * i + 1, 4));
        if (going) from += length, left -= length;
    }
    if (going && (left || !is_sound(heap))) going = damaged();
    for (uint32_t id = 1; id < heap->ids; id++) {
        Frame *frame = &heap->frames[id];
        if (!frame->packet) continue;
        if (!going) free_frame(heap, id);
        else frame->references = UINT32_MAX / 2;  /* Until `keep_only` has counted them. */
        if (frame->key) heap->frames[frame->key].spent.count = UINT32_MAX;
    }
    return finished();
}

static PyObject *checksum(Heap *heap, PyObject *argument) {
    unsigned long id = PyLong_AsUnsignedLong(argument);
    if (id > UINT32_MAX || !is_live(heap, id)) return misused(), NULL;
    return PyLong_FromUnsignedLong(heap->frames[id].hash);
}

static PyObject *nbytes(Heap *heap, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromLongLong(heap->packet_bytes + heap->ids * sizeof(Frame) + 4 * (int64_t)heap->bucket_count);
}

static PyObject *frame_count(Heap *heap, PyObject *Py_UNUSED(nothing)) { return PyLong_FromLong(heap->live); }

static void free_heap(Heap *heap) {
    PyTypeObject *type = Py_TYPE((PyObject *)heap);
    for (Cached *entry = cache; entry < cache + CACHED_FRAMES; entry++)
        if (entry->heap == heap) free(entry->buffer.data), *entry = (Cached){0};
    for (uint32_t id = 1; id < heap->ids; id++) free(heap->frames[id].packet);
    free(heap->frames), free(heap->buckets), free(heap->tables), free(heap->lookup);
    PyObject_Free(heap);
    Py_DecRef((PyObject *)type);
}

static PyObject *new_heap(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    Py_ssize_t size, item;
    PyObject *tables;
    int compresses;
    if (!PyArg_ParseTuple(arguments, "nnSp", &size, &item, &tables, &compresses)) return NULL;
    Py_ssize_t table_bytes = PyBytes_Size(tables);
    if (!lz4.compress || size < 1 || size > LONGEST_FRAME || item < 1 || size % item ||
        table_bytes > 256 * item * MOST_TABLES || (table_bytes && item != 2 && item != 4 && item != 8))
        return misused(), NULL;
    Heap *heap = (Heap *)PyType_GenericAlloc(type, 0);
    if (!heap) return NULL;
    heap->size = size, heap->item = item, heap->table_count = table_bytes / (256 * item);
    heap->compresses = compresses;
    if (!(heap->tables = malloc(table_bytes + 1)) || !grow(heap, 1)) {
        Py_DecRef((PyObject *)heap);
        return PyErr_NoMemory();
    }
    memcpy(heap->tables, PyBytes_AsString(tables), table_bytes);
    heap->frames[heap->ids++] = (Frame){0};
    return (PyObject *)heap;
}

static PyObject *bind(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *functions, *error;
    if (!PyArg_ParseTuple(arguments, "SO", &functions, &error)) return NULL;
    if (PyBytes_Size(functions) != sizeof lz4) return misused(), NULL;
    memcpy(&lz4, PyBytes_AsString(functions), sizeof lz4);
    Py_IncRef(damaged_error = error);
    return finished();
}

#define METHOD(name, flags) {#name, (PyCFunction)name, flags, NULL}
static PyMethodDef heap_methods[] = {
    METHOD(put, METH_VARARGS),   METHOD(get, METH_VARARGS),   METHOD(pack, METH_VARARGS),
    METHOD(keep_only, METH_O),   METHOD(dump, METH_NOARGS),   METHOD(load, METH_VARARGS),
    METHOD(checksum, METH_O),    METHOD(nbytes, METH_NOARGS), METHOD(frame_count, METH_NOARGS),
    {NULL, NULL, 0, NULL},
};
static PyType_Slot slots[] = {
    {Py_tp_new, new_heap}, {Py_tp_dealloc, free_heap}, {Py_tp_methods, heap_methods}, {0, NULL},
};
static PyType_Spec spec = {"lazyclip._frames._heap.FrameHeap", sizeof(Heap), 0, Py_TPFLAGS_DEFAULT, slots};
static PyMethodDef functions[] = {METHOD(bind, METH_VARARGS), {NULL, NULL, 0, NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_heap", .m_methods = functions};

PyMODINIT_FUNC PyInit__heap(void) {
    PyObject *made = PyModule_Create(&module), *type = made ? PyType_FromSpec(&spec) : NULL;
    if (type && !PyModule_AddObject(made, "FrameHeap", type)) return made;
    Py_DecRef(type), Py_DecRef(made);
    return NULL;
}
