/* The native loop: reads, checks, decodes, converts and writes rows, without the GIL.
 *
 * It includes no FFmpeg header. native.py hands it the functions of the FFmpeg that PyAV loaded,
 * and proves the offsets below before a user's frame depends on them. For the delta codec it hands
 * over LZ4's or zstd's. A run that fails for any reason is only left unmarked: the Python loop then takes
 * it, and explains what is wrong. */

/* No "#" formats, and no Py_RETURN_NONE: with a later Python's headers they fail on 3.11. */
#include <patchlevel.h>
#if PY_VERSION_HEX >= 0x030B0000  /* Before that, the stable ABI has no Py_buffer. */
#define Py_LIMITED_API 0x030B0000
#endif
#include <Python.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "../_frames/packets.h"

#define FIELD(type, base, offset) (*(type *)((char *)(base) + (offset)))
#define COUNT(view, type) ((int64_t)((view).len / (Py_ssize_t)sizeof(type)))

/* Offsets in AVFrame, AVPacket and AVCodecParameters. Those that move are in `av`. */
enum { LINESIZE = 64, WIDTH = 104, HEIGHT = 108, FORMAT = 116, PTS = 136 };
enum { PACKET_PTS = 8, PACKET_DATA = 24, PACKET_SIZE = 32, PACKET_FLAGS = 40 };
enum { EXTRADATA = 16, EXTRADATA_SIZE = 24 };
enum { END_OF_STREAM = -0x20464F45, CORRUPT = 1, BICUBIC = 4, PADDING = 64 };
enum { KEY = 1, DAMAGED = 16, SKIPPED = 64 };        /* Flags of a plan's packets. */
enum { REFUSED, FIRST_PLANE, GBR, TO_GBR, TO_RGB };  /* Routes from a frame to its samples. */
enum { LONGEST_SIDE = 1 << 16, RETURN_AFTER_MS = 100 };
enum { LANE = 0xFC, READ_AHEAD = 16 << 10, STACK_AHEAD = 8 };

static struct {
    void *(*find_decoder)(const char *), *(*alloc_context)(void *);
    void *(*alloc_parameters)(void), *(*alloc_packet)(void), *(*alloc_frame)(void);
    void (*free_context)(void **), (*free_parameters)(void **);
    void (*free_packet)(void **), (*free_frame)(void **);
    int (*from_context)(void *, void *), (*to_context)(void *, void *);
    int (*set_options)(void *, const char *, const char *, const char *);
    int (*open)(void *, void *, void *);
    int (*send)(void *, void *), (*receive)(void *, void *);
    void (*flush)(void *);
    int (*pixel_format)(const char *);
    unsigned long (*crc32)(unsigned long, const uint8_t *, unsigned);
    void *(*new_scaler)(int, int, int, int, int, int, int, void *, void *, void *);
    const int *(*matrix)(int);
    int (*set_colours)(void *, const int *, int, const int *, int, int, int, int);
    int (*scale)(void *, uint8_t *const *, const int *, int, int, uint8_t *const *, const int *);
    void (*free_scaler)(void *);
    int64_t flags, color_range, colorspace, decode_errors;
} av;

typedef struct {
    void *(*create)(void);
    size_t (*free)(void *), (*decompress)(void *, void *, size_t, const void *, size_t);
} Zstd;

/* The tables of plan.py. */
typedef struct { int64_t video, offset, length, first_run, stop_run; } Read;
typedef struct { int64_t first_packet, stop_packet, first_output, stop_output; } Run;
typedef struct { int64_t number, offset, size, crc, rank, flags; } Packet;
typedef struct { int64_t rank, batch, row; } Output;

typedef struct { uint8_t *data; size_t size; } Scratch;
typedef struct { int format, width, height, colorspace, color_range; } Kind;
/* Sample (x, y) of channel c is at planes[c] + x * across + y * down[c]. */
typedef struct { uint8_t *planes[3]; int64_t down[3], across, width, height; } Image;
/* Pixel i of a resized axis blends `taps` pixels from starts[i], in fixed point. */
typedef struct { Py_buffer starts, weights; int taps, shift; } Filter;

typedef struct {
    void *context, *packet, *frame, *scaler;
    Kind kind;
    int route;
    Scratch bytes, colours, upright, narrow;
    /* For the delta codec, in place of the above but `bytes`. */
    Zstd zstd;
    void *inflater;  /* For format 2. */
    Decompress lz4;  /* For format 3. */
    int packed;
    int64_t table_bytes;
    Scratch tables, last, change, frame_now;
} Decoder;

typedef struct {
    Decoder *decoder;
    PyObject *choose_route;
    PyThreadState *thread;
    int channels, item, turns, mirrored, height, width, out_height, out_width;
    Filter rows, columns;
    Py_buffer reads, runs, packets, outputs, done, taken, paths, data, packed, *batches;
    Py_ssize_t path_bytes, batch_count;
    int64_t frame_bytes;
} Job;

/* Whether `count` items from `first` lie among `total`. It can't overflow. */
static int within(int64_t first, int64_t count, int64_t total) {
    return first >= 0 && count >= 0 && first <= total && count <= total - first;
}

static int spans(int64_t first, int64_t stop, int64_t total) {
    return 0 <= first && first <= stop && stop <= total;
}

static uint8_t *reserve(Scratch *scratch, int64_t size) {
    if (scratch->size < (size_t)size + PADDING) {
        void *data = NULL;
        free(scratch->data);
        scratch->size = posix_memalign(&data, 64, size + PADDING) ? 0 : size + PADDING;
        /* Cleared, so that what a routine fails to write can't pass for its result. */
        scratch->data = scratch->size ? memset(data, 0, scratch->size) : NULL;
    }
    return scratch->data;
}

/* ---- From a decoded frame to its row ---- */

/* Python says which route gives PyAV's pixels for this kind of frame. */
static void change_kind(Job *job, Kind kind) {
    Decoder *d = job->decoder;
    int full_range = 0, flags = FIELD(int, d->frame, av.flags);
    d->kind = kind;
    d->route = REFUSED;
    PyEval_RestoreThread(job->thread);
    PyObject *answer = PyErr_Occurred() ? NULL : PyObject_CallFunction(
        job->choose_route, "(iiiii)i", kind.format, kind.width, kind.height, kind.colorspace,
        kind.color_range, flags);
    if (answer) PyArg_ParseTuple(answer, "ip", &d->route, &full_range);
    Py_DecRef(answer);
    job->thread = PyEval_SaveThread();
    if (d->route < TO_GBR) return;
    int target = av.pixel_format(d->route == TO_GBR ? "gbrp" : "rgb24");
    av.free_scaler(d->scaler);
    d->scaler = av.new_scaler(kind.width, kind.height, kind.format, kind.width, kind.height,
                              target, BICUBIC, NULL, NULL, NULL);
    const int *matrix = av.matrix(kind.colorspace);
    if (d->scaler) av.set_colours(d->scaler, matrix, full_range, matrix, 1, 0, 1 << 16, 1 << 16);
    else d->route = REFUSED;
}

static int to_image(Job *job, Image *image) {
    Decoder *d = job->decoder;
    void *frame = d->frame;
    Kind kind = {FIELD(int, frame, FORMAT), FIELD(int, frame, WIDTH), FIELD(int, frame, HEIGHT),
                 FIELD(int, frame, av.colorspace), FIELD(int, frame, av.color_range)};
    int sideways = job->turns % 2;
    if ((sideways ? kind.height : kind.width) != job->width ||
        (sideways ? kind.width : kind.height) != job->height) return 0;
    if (memcmp(&kind, &d->kind, sizeof kind)) change_kind(job, kind);
    if (d->route <= REFUSED || (d->route == FIRST_PLANE) != (job->channels == 1)) return 0;
    uint8_t **planes = frame, *converted[4] = {0};
    int *steps = &FIELD(int, frame, LINESIZE), converted_steps[4] = {0};
    int packed = d->route >= TO_RGB, across = packed ? 3 : job->item;
    if (d->route >= TO_GBR) {
        /* libswscale's vector routines write whole blocks, so they never get a user's row. */
        int64_t step = (kind.width + 15) / 16 * 16 * across, plane = step * kind.height + PADDING;
        if (!reserve(&d->colours, 3 * plane)) return 0;
        for (int c = 0; c < (packed ? 1 : 3); c++)
            converted[c] = d->colours.data + c * plane, converted_steps[c] = (int)step;
        if (av.scale(d->scaler, planes, steps, 0, kind.height, converted, converted_steps) !=
            kind.height) return 0;
        planes = converted, steps = converted_steps;
    }
    *image = (Image){.across = across, .width = kind.width, .height = kind.height};
    for (int c = 0; c < job->channels; c++) {
        int plane = packed || job->channels == 1 ? 0 : (c + 2) % 3;
        if (!planes[plane] || abs(steps[plane]) < kind.width * across) return 0;
        image->planes[c] = planes[plane] + (packed ? c : 0), image->down[c] = steps[plane];
    }
    return 1;
}

/* Copy one channel into a dense plane, mirrored and then turned anticlockwise. */
static void copy_upright(const Job *job, const Image *image, int c, uint8_t *restrict to) {
    const uint8_t *from = image->planes[c];
    int64_t across = image->across, down = image->down[c], item = job->item;
    int64_t width = image->width, height = image->height;
    if (job->mirrored) from += (width - 1) * across, across = -across;
    for (int turn = 0; turn < job->turns; turn++) {
        int64_t was_across = across, was_width = width;
        from += (width - 1) * across;
        across = down, down = -was_across, width = height, height = was_width;
    }
    if (across == item && down == width * item) width *= height, height = 1;
    for (int64_t y = 0; y < height; y++, to += width * item) {
        const uint8_t *line = from + y * down;
        if (across == item) memcpy(to, line, width * item);
        else if (item == 1) for (int64_t x = 0; x < width; x++) to[x] = line[x * across];
        else for (int64_t x = 0; x < width; x++) memcpy(to + x * item, line + x * across, item);
    }
}

static uint8_t rounded(int32_t sum, int shift) {
    sum = (sum + (1 << (shift - 1))) >> shift;
    return sum < 0 ? 0 : sum > 255 ? 255 : sum;
}

static void resize_line(const Filter *filter, const uint8_t *from, uint8_t *restrict to, int size) {
    const int64_t *starts = filter->starts.buf;
    const int16_t *weights = filter->weights.buf;
    int x = 0, taps = filter->taps, shift = filter->shift;
#ifdef __SSE2__
    for (__m128i zero = _mm_setzero_si128(); taps % 8 == 0 && x + 4 <= size; x += 4) {
        __m128i s[4] = {zero, zero, zero, zero};
        for (int tap = 0; tap < taps; tap += 8)
            for (int i = 0; i < 4; i++) {
                __m128i pixels = _mm_loadl_epi64((const void *)(from + starts[x + i] + tap));
                __m128i by = _mm_loadu_si128((const void *)(weights + (x + i) * taps + tap));
                s[i] = _mm_add_epi32(s[i], _mm_madd_epi16(_mm_unpacklo_epi8(pixels, zero), by));
            }
        __m128i a = _mm_add_epi32(_mm_unpacklo_epi32(s[0], s[1]), _mm_unpackhi_epi32(s[0], s[1]));
        __m128i b = _mm_add_epi32(_mm_unpacklo_epi32(s[2], s[3]), _mm_unpackhi_epi32(s[2], s[3]));
        __m128i sums = _mm_add_epi32(_mm_unpacklo_epi64(a, b), _mm_unpackhi_epi64(a, b));
        sums = _mm_srai_epi32(_mm_add_epi32(sums, _mm_set1_epi32(1 << (shift - 1))), shift);
        int32_t four = _mm_cvtsi128_si32(_mm_packus_epi16(_mm_packs_epi32(sums, zero), zero));
        memcpy(to + x, &four, 4);
    }
#endif
    for (; x < size; x++) {
        uint32_t sum = 0;
        for (int tap = 0; tap < taps; tap++) sum += from[starts[x] + tap] * weights[x * taps + tap];
        to[x] = rounded(sum & 0x3FFFFFFF, shift);
    }
}

/* Across and then down, rounding to bytes in between, as torch does. */
static int resize(Job *job, const uint8_t *from, int64_t down, uint8_t *restrict to) {
    int64_t width = job->out_width, taps = job->rows.taps;
    int shift = job->rows.shift;
    uint32_t *restrict sums = (void *)reserve(&job->decoder->narrow, width * (4 + job->height));
    if (!sums) return 0;
    uint8_t *narrow = (uint8_t *)(sums + width);
    for (int64_t y = 0; y < job->height; y++)
        resize_line(&job->columns, from + y * down, narrow + y * width, (int)width);
    for (int64_t y = 0; y < job->out_height; y++, to += width) {
        const uint8_t *line = narrow + ((int64_t *)job->rows.starts.buf)[y] * width;
        memset(sums, 0, 4 * width);
        for (int64_t tap = 0; tap < taps; tap++, line += width) {
            int16_t weight = ((int16_t *)job->rows.weights.buf)[y * taps + tap];
            for (int64_t x = 0; weight && x < width; x++) sums[x] += (int16_t)line[x] * weight;
        }
        for (int64_t x = 0; x < width; x++) to[x] = rounded(sums[x] & 0x3FFFFFFF, shift);
    }
    return 1;
}

static int convert(Job *job, uint8_t *row) {
    Image image;
    if (!to_image(job, &image)) return 0;
    for (int c = 0; c < job->channels; c++, row += job->frame_bytes / job->channels) {
        if (job->out_height == job->height && job->out_width == job->width) {
            copy_upright(job, &image, c, row);
        } else if (image.across == 1 && !job->turns && !job->mirrored) {
            if (!resize(job, image.planes[c], image.down[c], row)) return 0;
        } else {
            uint8_t *upright = reserve(&job->decoder->upright, (int64_t)job->width * job->height);
            if (upright) copy_upright(job, &image, c, upright);
            if (!upright || !resize(job, upright, job->width, row)) return 0;
        }
    }
    return 1;
}

/* ---- From a plan to decoded frames ---- */

static uint8_t *row_of(const Job *job, Output output) {
    if (!within(output.batch, 1, job->batch_count)) return NULL;
    const Py_buffer *batch = &job->batches[output.batch];
    if (!within(output.row, 1, batch->len / job->frame_bytes)) return NULL;
    return (uint8_t *)batch->buf + output.row * job->frame_bytes;
}

/* Copy `count` samples that lie `step` apart, or look them up in a table. */
static inline void copy_samples(uint8_t *restrict to, const uint8_t *from, const uint8_t *table,
                                int64_t count, int64_t step, int64_t item) {
    if (table) for (int64_t i = 0; i < count; i++) memcpy(to + i * item, table + from[i * step] * item, item);
    else if (step == 1) memcpy(to, from, count * item);
    else for (int64_t i = 0; i < count; i++) memcpy(to + i * item, from + i * step * item, item);
}

/* `change` has `size` bytes: a bit for each of `words`, and then what to XOR the marked ones with. */
static int apply_change(uint64_t *restrict frame, int64_t words, const uint64_t *change, size_t size) {
    int64_t groups = (words + 63) / 64, at = groups, stop = size / 8;
    if (size % 8 || stop < groups || (words % 64 && change[groups - 1] >> words % 64)) return 0;
    for (int64_t group = 0; group < groups; group++, frame += 64)
        for (uint64_t bits = change[group]; bits; bits &= bits - 1) {
            if (at == stop) return 0;
            frame[__builtin_ctzll(bits)] ^= change[at++];
        }
    return at == stop;
}

/* Write a delta frame, whose samples may be places in a table, to one row. */
static int write_samples(Job *job, const uint8_t *frame, int table, int64_t batch, int64_t number) {
    Decoder *d = job->decoder;
    uint8_t *row = row_of(job, (Output){0, batch, number});
    int packed = row && batch < job->packed.len && ((char *)job->packed.buf)[batch];
    if (!row || (packed && !d->packed)) return 0;
    int64_t item = job->item, planes = d->packed && !packed ? job->channels : 1;
    int64_t count = job->frame_bytes / item / planes;
    const uint8_t *values = table ? d->tables.data + (table - 1) * 256 * item : NULL;
    for (int64_t c = 0; c < planes; c++, row += count * item) {
        const uint8_t *from = frame + c * (table ? 1 : item);
        /* With a constant size, each sample is one move. */
        if (item == 1) copy_samples(row, from, values, count, planes, 1);
        else if (item == 4) copy_samples(row, from, values, count, planes, 4);
        else copy_samples(row, from, values, count, planes, item);
    }
    return 1;
}

/* Returns the frame, or NULL. *table is that of the packet before, or -1. A change of format 3
 * that is not `wanted` is skipped, as no other packet depends on it. See _codec/delta.py. */
static const uint8_t *undo_packet(Job *job, const uint8_t *bytes, int64_t length, int *table, int wanted) {
    Decoder *d = job->decoder;
    int keyframe = bytes[0] & PACKET_KEY, number = bytes[0] & (d->lz4 ? PACKET_TABLE : ~PACKET_KEY);
    int64_t size = job->frame_bytes / (number ? job->item : 1);
    if ((!keyframe && number != *table) || number * 256 * job->item > d->table_bytes) return NULL;
    *table = number;
    uint8_t *last = reserve(&d->last, job->frame_bytes), *change = reserve(&d->change, longest_change(size));
    if (!last || !change) return NULL;
    if (d->lz4) {
        if (keyframe) return unpack_key(d->lz4, bytes, length, last, size) ? last : NULL;
        uint8_t *frame = reserve(&d->frame_now, size);
        if (!frame || !wanted) return frame;
        return unpack_change(d->lz4, bytes, length, memcpy(frame, last, size), size, change) ? frame : NULL;
    }
    int64_t words = (size + 7) / 8, room = keyframe ? size : 8 * words + mask_bytes(size);
    size_t got = d->zstd.decompress(d->inflater, keyframe ? last : change, room, bytes + 1, length - 1);
    if (got > (size_t)room) return NULL;  /* As zstd's errors are. */
    return (keyframe ? got == (size_t)size : apply_change((void *)last, words, (void *)change, got)) ? last : NULL;
}

static int undo_delta(Job *job, const uint8_t *bytes, Packet packet, int *table, int64_t *next,
                      int64_t stop) {
    const Output *outputs = job->outputs.buf;
    int wanted = *next < stop && outputs[*next].rank == packet.rank;
    const uint8_t *frame = undo_packet(job, bytes, packet.size, table, wanted);
    for (; frame && *next < stop && outputs[*next].rank == packet.rank; ++*next)
        if (!write_samples(job, frame, *table, outputs[*next].batch, outputs[*next].row)) return 0;
    return frame != NULL;
}

/* Take every frame that the codec has ready, and write those that outputs from *next want. */
static int receive(Job *job, int64_t *next, int64_t stop, int64_t *latest) {
    void *frame = job->decoder->frame;
    const Output *outputs = job->outputs.buf;
    int status;
    while (!(status = av.receive(job->decoder->context, frame))) {
        int64_t rank = FIELD(int64_t, frame, PTS);
        if (FIELD(int, frame, av.decode_errors) || FIELD(int, frame, av.flags) & CORRUPT) return 0;
        if (rank == INT64_MIN) continue;
        if (rank < *latest) return 0;
        *latest = rank;
        for (uint8_t *first = NULL; *next < stop && outputs[*next].rank == rank; ++*next) {
            uint8_t *row = row_of(job, outputs[*next]);
            if (!row) return 0;
            if (first) memmove(row, first, job->frame_bytes);
            else if (!convert(job, first = row)) return 0;
        }
    }
    return status == -EAGAIN || status == END_OF_STREAM;
}

/* `data` holds `length` bytes of the file, from `offset`. */
static int decode_run(Job *job, Run run, const uint8_t *data, int64_t offset, int64_t length) {
    void *context = job->decoder->context, *sent = job->decoder->packet;
    int64_t next = run.first_output, latest = -1;
    if (!spans(run.first_packet, run.stop_packet, COUNT(job->packets, Packet)) ||
        !spans(next, run.stop_output, COUNT(job->outputs, Output)) ||
        run.stop_output > job->done.len) return 0;
    int table = -1;
    if (context) av.flush(context);
    for (int64_t at = run.first_packet; at < run.stop_packet; at++) {
        Packet packet = ((Packet *)job->packets.buf)[at];
        if (packet.flags & SKIPPED) continue;
        if (packet.flags & DAMAGED || packet.size < 1 || packet.size > INT32_MAX - PADDING ||
            packet.offset < offset || !within(packet.offset - offset, packet.size, length)) return 0;
        const uint8_t *bytes = data + (packet.offset - offset);
        if (packet.crc >= 0 && (int64_t)av.crc32(0, bytes, packet.size) != packet.crc) return 0;
        if (!context) {
            if (!undo_delta(job, bytes, packet, &table, &next, run.stop_output)) return 0;
            continue;
        }
        /* The packet owns no buffer, so FFmpeg makes a padded copy. */
        FIELD(const uint8_t *, sent, PACKET_DATA) = bytes;
        FIELD(int, sent, PACKET_SIZE) = (int)packet.size;
        FIELD(int64_t, sent, PACKET_PTS) = packet.rank < 0 ? INT64_MIN : packet.rank;
        FIELD(int, sent, PACKET_FLAGS) = packet.flags & KEY;
        if (av.send(context, sent) || !receive(job, &next, run.stop_output, &latest)) return 0;
    }
    if (context && (av.send(context, NULL) || !receive(job, &next, run.stop_output, &latest)))
        return 0;
    if (next < run.stop_output) return 0;
    memset((char *)job->done.buf + run.first_output, 1, run.stop_output - run.first_output);
    return 1;
}

/* One ranged read. Returns the count of bytes that it got. */
static int64_t read_file(Job *job, Read read) {
    if (!within(read.video, 1, job->paths.len / job->path_bytes) ||
        !within(read.offset, read.length, INT64_MAX) || read.length > INT32_MAX) return 0;
    const char *path = (char *)job->paths.buf + read.video * job->path_bytes;
    uint8_t *data = reserve(&job->decoder->bytes, read.length);
    /* Without O_NONBLOCK, a pipe in the file's place would hang the thread. */
    int file = data && !path[job->path_bytes - 1] ? open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
    int64_t done = 0, count;
    while (file >= 0 && done < read.length &&
           (count = pread(file, data + done, read.length - done, read.offset + done)) > 0)
        done += count;
    if (file >= 0) close(file);
    return done;
}

static int64_t milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* Take reads, beside other threads, until none is left, a run fails, or it is time to let Python
 * see signals and forks. Returns the count of runs decoded, or -1 after a failure. */
static int64_t decode_reads(Job *job) {
    int64_t runs = 0, deadline = milliseconds() + RETURN_AFTER_MS;
    do {
        int64_t at = __atomic_fetch_add((int64_t *)job->taken.buf, 1, __ATOMIC_RELAXED);
        if (!within(at, 1, COUNT(job->reads, Read))) break;
        Read read = ((Read *)job->reads.buf)[at];
        if (read.offset < 0 || !spans(read.first_run, read.stop_run, COUNT(job->runs, Run)))
            return -1;
        int64_t length = job->data.buf ? job->data.len : read_file(job, read);
        const uint8_t *data = job->data.buf ? job->data.buf : job->decoder->bytes.data;
        for (at = read.first_run; at < read.stop_run; at++, runs++)
            if (!decode_run(job, ((Run *)job->runs.buf)[at], data, read.offset, length)) return -1;
    } while (milliseconds() < deadline);
    return runs;
}

/* ---- Delta frames of format 3, with no plan: see recorded.py ---- */

typedef struct __attribute__((packed)) { uint64_t place; uint32_t size, crc, check; } Entry;
typedef struct { const char *path; Py_buffer entries; } Segment;
typedef struct { int64_t segment, entry, batch, row; } Frame;
/* An open segment, and the part of it that is in the decoder's `bytes`. */
typedef struct { int file; int64_t offset, length; } Window;

/* A checked packet. If `later` is near, it comes with the same read. */
static const uint8_t *packet_at(Job *job, Window *window, Entry entry, Entry later) {
    int64_t offset = entry.place >> 8, stop = (later.place >> 8) + later.size;
    if (entry.size < 1 || entry.size > INT32_MAX - PADDING - READ_AHEAD) return NULL;
    if (offset < window->offset || !within(offset - window->offset, entry.size, window->length)) {
        int64_t length = within(stop - offset - entry.size, 0, READ_AHEAD) ? stop - offset : entry.size;
        uint8_t *data = reserve(&job->decoder->bytes, length);
        window->offset = offset, window->length = data ? pread(window->file, data, length, offset) : 0;
        if (window->length < entry.size) return NULL;
    }
    const uint8_t *bytes = job->decoder->bytes.data + (offset - window->offset);
    return av.crc32(0, bytes, entry.size) == entry.crc ? bytes : NULL;
}

/* `wanted` are of one segment, in the order of its entries. */
static int gather_from(Job *job, const Segment *segment, const Frame *wanted, int64_t count) {
    const Entry *entries = segment->entries.buf;
    for (int64_t i = 0; i < count; i++)
        if (!within(wanted[i].entry, 1, COUNT(segment->entries, Entry))) return 0;
    Window window = {open(segment->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK), 0, 0};
    const uint8_t *frame = NULL;
    int64_t i = 0, decoded = -1;
    for (int table = -1; window.file >= 0 && i < count; i++) {
        int64_t at = wanted[i].entry, own_key = at, ahead = i;
        while (own_key >= 0 && own_key != decoded && !(entries[own_key].place & KEY)) own_key--;
        if (own_key < 0 || (entries[own_key].place ^ entries[at].place) & LANE) break;
        while (ahead + 1 < count && wanted[ahead + 1].entry <= at + STACK_AHEAD) ahead++;
        for (int64_t next = own_key == decoded ? at : own_key; decoded != at; next = at) {
            const uint8_t *bytes = packet_at(job, &window, entries[next], entries[wanted[ahead].entry]);
            if (bytes && !(bytes[0] & PACKET_KEY) != !(entries[next].place & KEY)) bytes = NULL;
            frame = bytes ? undo_packet(job, bytes, entries[next].size, &table, 1) : NULL;
            decoded = frame ? next : at;
        }
        if (!frame || !write_samples(job, frame, table, wanted[i].batch, wanted[i].row)) break;
    }
    if (window.file >= 0) close(window.file);
    return i == count;
}

static int gather_frames(Job *job, const Segment *segments, int64_t segment_count, Py_buffer view) {
    const Frame *wanted = view.buf;
    for (int64_t first = 0, stop = 0; first < COUNT(view, Frame); first = stop) {
        while (stop < COUNT(view, Frame) && wanted[stop].segment == wanted[first].segment) stop++;
        if (!within(wanted[first].segment, 1, segment_count) ||
            !gather_from(job, &segments[wanted[first].segment], wanted + first, stop - first)) return 0;
    }
    return 1;
}

/* ---- What Python calls ---- */

static int aligned(const Py_buffer *view) { return (uintptr_t)view->buf % 8 == 0 || !view->len; }

static int filter_fits(const Filter *filter, int from, int to) {
    int fits = aligned(&filter->starts) && aligned(&filter->weights) && filter->taps > 0 &&
               COUNT(filter->starts, int64_t) == to && within(filter->shift - (int64_t)1, 1, 22) &&
               COUNT(filter->weights, int16_t) == (int64_t)to * filter->taps &&
               (int64_t)to * filter->taps <= INT32_MAX;
    for (int i = 0; fits && i < to; i++)
        fits = within(((int64_t *)filter->starts.buf)[i], filter->taps, from);
    return fits;
}

static int picture_fits(const Job *job) {
    int sides[] = {job->height, job->width, job->out_height, job->out_width};
    for (int i = 0; i < 4; i++)
        if (sides[i] < 1 || sides[i] > LONGEST_SIDE) return 0;
    if (job->decoder->context)
        return job->channels == 1 ? spans(1, job->item, 4) : job->channels == 3 && job->item == 1;
    return job->height == job->out_height && job->width == job->out_width &&
           spans(1, job->channels, LONGEST_SIDE) && spans(1, job->item, 16) &&
           (int64_t)job->channels * job->item * job->height * job->width <= 1 << 30;
}

static int job_fits(const Job *job) {
    int resized = job->height != job->out_height || job->width != job->out_width;
    if (!picture_fits(job)) return 0;
    if (resized &&
        !(job->item == 1 && filter_fits(&job->rows, job->height, job->out_height) &&
          filter_fits(&job->columns, job->width, job->out_width))) return 0;
    return within(job->turns, 1, 4) && job->path_bytes > 0 && job->taken.len == 8 &&
           aligned(&job->taken) && aligned(&job->reads) && aligned(&job->runs) &&
           aligned(&job->packets) && aligned(&job->outputs);
}

static void hold_batches(Job *job, PyObject *batches) {
    if (!(job->batches = calloc(PyTuple_Size(batches) + 1, sizeof(Py_buffer)))) PyErr_NoMemory();
    while (job->batches && job->batch_count < PyTuple_Size(batches) &&
           !PyObject_GetBuffer(PyTuple_GetItem(batches, job->batch_count),
                               &job->batches[job->batch_count], PyBUF_WRITABLE))
        job->batch_count++;
}

static void release_batches(Job *job) {
    while (job->batch_count--) PyBuffer_Release(&job->batches[job->batch_count]);
    free(job->batches);
    PyBuffer_Release(&job->packed);
}

static PyObject *gather(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Job j = {0};
    PyObject *capsule, *listed, *batches;
    Py_buffer wanted;
    if (!PyArg_ParseTuple(arguments, "O(iiii)O!y*O!y*", &capsule, &j.channels, &j.item, &j.height, &j.width,
                          &PyList_Type, &listed, &wanted, &PyTuple_Type, &batches, &j.packed)) return NULL;
    j.out_height = j.height, j.out_width = j.width;
    hold_batches(&j, batches);
    Py_ssize_t count = PyList_Size(listed), held = 0;
    Segment *segments = calloc(count + 1, sizeof *segments);
    while (segments && held < count && !PyErr_Occurred() &&
           PyArg_ParseTuple(PyList_GetItem(listed, held), "yy*", &segments[held].path, &segments[held].entries))
        held++;
    int whole = segments && !PyErr_Occurred() && (j.decoder = PyCapsule_GetPointer(capsule, "decoder")) &&
                j.decoder->lz4 && picture_fits(&j) && aligned(&wanted);
    if (whole) {
        j.frame_bytes = (int64_t)j.channels * j.item * j.height * j.width;
        j.thread = PyEval_SaveThread();
        whole = gather_frames(&j, segments, count, wanted);
        PyEval_RestoreThread(j.thread);
    }
    while (held--) PyBuffer_Release(&segments[held].entries);
    free(segments);
    PyBuffer_Release(&wanted);
    release_batches(&j);
    return PyErr_Occurred() ? NULL : PyLong_FromLong(whole);
}

static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Job j = {0};
    PyObject *capsule, *batches;
    int64_t runs = -1;
    if (!PyArg_ParseTuple(
            arguments, "OO(iiiiiiii)(y*y*ii)(y*y*ii)y*w*y*y*y*w*y*nz*O!y*", &capsule, &j.choose_route,
            &j.channels, &j.item, &j.turns, &j.mirrored, &j.height, &j.width, &j.out_height,
            &j.out_width, &j.rows.starts, &j.rows.weights, &j.rows.taps, &j.rows.shift,
            &j.columns.starts, &j.columns.weights, &j.columns.taps, &j.columns.shift, &j.reads,
            &j.taken, &j.runs, &j.packets, &j.outputs, &j.done, &j.paths, &j.path_bytes, &j.data,
            &PyTuple_Type, &batches, &j.packed)) return NULL;
    hold_batches(&j, batches);
    if (!PyErr_Occurred() && (j.decoder = PyCapsule_GetPointer(capsule, "decoder")) && job_fits(&j)) {
        j.frame_bytes = (int64_t)j.channels * j.item * j.out_height * j.out_width;
        j.thread = PyEval_SaveThread();
        runs = decode_reads(&j);
        PyEval_RestoreThread(j.thread);
    }
    Py_buffer *views[] = {&j.rows.starts, &j.rows.weights, &j.columns.starts, &j.columns.weights,
                          &j.reads, &j.taken, &j.runs, &j.packets, &j.outputs, &j.done, &j.paths,
                          &j.data};
    for (size_t i = 0; i < sizeof views / sizeof *views; i++) PyBuffer_Release(views[i]);
    release_batches(&j);
    return PyErr_Occurred() ? NULL : PyLong_FromLongLong(runs);
}

static void close_decoder(PyObject *capsule) {
    Decoder *d = PyCapsule_GetPointer(capsule, "decoder");
    av.free_context(&d->context), av.free_packet(&d->packet), av.free_frame(&d->frame);
    av.free_scaler(d->scaler);
    free(d->bytes.data), free(d->colours.data), free(d->upright.data), free(d->narrow.data);
    if (d->inflater) d->zstd.free(d->inflater);
    free(d->tables.data), free(d->last.data), free(d->change.data), free(d->frame_now.data);
    free(d);
}

static PyObject *open_delta(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *functions, *tables;
    int packed;
    if (!PyArg_ParseTuple(arguments, "SSp", &functions, &tables, &packed)) return NULL;
    int is_lz4 = PyBytes_Size(functions) == sizeof(Decompress);
    Decoder *d = av.open && (is_lz4 || PyBytes_Size(functions) == sizeof(Zstd)) ? calloc(1, sizeof *d) : NULL;
    if (!d) return Py_BuildValue("");
    PyObject *capsule = PyCapsule_New(d, "decoder", close_decoder);
    if (!capsule) return free(d), NULL;
    memcpy(is_lz4 ? (void *)&d->lz4 : &d->zstd, PyBytes_AsString(functions), PyBytes_Size(functions));
    d->packed = packed, d->table_bytes = PyBytes_Size(tables);
    if ((is_lz4 || (d->inflater = d->zstd.create())) && reserve(&d->tables, d->table_bytes)) {
        memcpy(d->tables.data, PyBytes_AsString(tables), d->table_bytes);
        return capsule;
    }
    Py_DecRef(capsule);
    return Py_BuildValue("");
}

static PyObject *open_decoder(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *name, *options;
    PyObject *extradata;
    if (!PyArg_ParseTuple(arguments, "ssS", &name, &options, &extradata)) return NULL;
    Py_ssize_t size = PyBytes_Size(extradata);
    void *codec = av.open && size < INT32_MAX - PADDING ? av.find_decoder(name) : NULL;
    Decoder *d = codec ? calloc(1, sizeof *d) : NULL;
    if (!d) return Py_BuildValue("");
    PyObject *capsule = PyCapsule_New(d, "decoder", close_decoder);
    if (!capsule) return free(d), NULL;
    d->context = av.alloc_context(codec), d->packet = av.alloc_packet(), d->frame = av.alloc_frame();
    void *parameters = av.alloc_parameters();
    int ready = d->context && d->packet && d->frame && parameters &&
                av.from_context(parameters, d->context) >= 0;
    if (ready) {
        /* The context takes a copy, so Python's bytes are only lent. */
        FIELD(const char *, parameters, EXTRADATA) = size ? PyBytes_AsString(extradata) : NULL;
        FIELD(int, parameters, EXTRADATA_SIZE) = (int)size;
        ready = av.to_context(d->context, parameters) >= 0;
        FIELD(const char *, parameters, EXTRADATA) = NULL;
    }
    av.free_parameters(&parameters);
    if (ready && av.set_options(d->context, options, "=", ",") >= 0 &&
        av.open(d->context, codec, NULL) >= 0) return capsule;
    Py_DecRef(capsule);
    return Py_BuildValue("");
}

static PyObject *bind(PyObject *Py_UNUSED(module), PyObject *table) {
    if (PyBytes_Size(table) != sizeof av)
        return PyErr_Format(PyExc_ValueError, "it was built from another version of lazyclip");
    memcpy(&av, PyBytes_AsString(table), sizeof av);
    return Py_BuildValue("");
}

static PyMethodDef methods[] = {
    {"bind", bind, METH_O, "Take FFmpeg's functions, and the offsets that move."},
    {"open_decoder", open_decoder, METH_VARARGS, "A decoder, or None if it does not open."},
    {"open_delta", open_delta, METH_VARARGS, "The same for the delta codec."},
    {"decode", decode, METH_VARARGS, "Decode reads. Returns the count of runs, or -1."},
    {"gather", gather, METH_VARARGS, "Read delta frames by their entries. Says whether all were whole."},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_loop", .m_methods = methods};

PyMODINIT_FUNC PyInit__loop(void) { return PyModule_Create(&module); }
