/* Pillow's resize of 8-bit images, with the same bytes.
 *
 * Pillow filters one axis and then the other, and rounds to bytes after each. Its weights are worked out in doubles
 * and rounded to 22 bits, so the order of the operations in plan_axis() is part of the result. AVX2 multiplies 16 bits,
 * so each weight is split in two, and the two sums are joined modulo 2^32, in which the true sum fits. */
#include "pixels.h"

#ifdef __x86_64__
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { WEIGHT_BITS = 22, LOW_BITS = 11, GROUP = 4 /* outputs that one step of the horizontal pass makes */ };

/* The weights of two inputs that are next to each other. */
typedef struct {
    int16_t high[2], low[2];
} Pair;

/* For each output along one axis: its first input, and then `pairs` pairs of weights, which end with zeros. */
typedef struct {
    ptrdiff_t pairs, *first;
    Pair *weights;
} Axis;

static double sinc(double x) { return x == 0 ? 1 : sin(x * M_PI) / (x * M_PI); }

static inline double weight_at(double x, Filter filter) {
    if (filter == LANCZOS)
        return x >= -3 && x < 3 ? sinc(x) * sinc(x / 3) : 0;
    x = fabs(x);
    if (filter == BILINEAR)
        return x < 1 ? 1 - x : 0;
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

static void free_axis(Axis *axis) { free(axis->first), free(axis->weights); }

static bool plan_axis(Axis *axis, ptrdiff_t inputs, ptrdiff_t outputs, Filter filter) {
    const double scale = (double)inputs / outputs, stretch = scale < 1 ? 1 : scale, shrink = 1 / stretch;
    const double reach = (filter == BILINEAR ? 1 : filter == BICUBIC ? 2 : 3) * stretch;
    if (!(axis->first = calloc(2 * outputs + GROUP, sizeof *axis->first)))
        return false;
    ptrdiff_t *counts = axis->first + outputs + GROUP, most = 1;
    for (ptrdiff_t i = 0; i < outputs; i++) {
        const double centre = (i + 0.5) * scale;
        const ptrdiff_t first = (ptrdiff_t)(centre - reach + 0.5), end = (ptrdiff_t)(centre + reach + 0.5);
        axis->first[i] = first < 0 ? 0 : first;
        counts[i] = (end > inputs ? inputs : end) - axis->first[i];
        most = counts[i] > most ? counts[i] : most;
    }
    axis->pairs = (most + 1) / 2;
    axis->weights = calloc((outputs + GROUP) * axis->pairs, sizeof(Pair));
    double *exact = axis->weights ? malloc(most * sizeof(double)) : NULL;
    if (!exact)
        return false;
    for (ptrdiff_t i = 0; i < outputs; i++) {
        double centre = (i + 0.5) * scale, sum = 0;
        for (ptrdiff_t tap = 0; tap < counts[i]; tap++)
            sum += exact[tap] = weight_at((tap + axis->first[i] - centre + 0.5) * shrink, filter);
        for (ptrdiff_t tap = 0; tap < counts[i]; tap++) {
            const double share = sum != 0 ? exact[tap] / sum : exact[tap];
            const int32_t weight = (int32_t)(share * (1 << WEIGHT_BITS) + (share < 0 ? -0.5 : 0.5));
            Pair *pair = &axis->weights[i * axis->pairs + tap / 2];
            pair->high[tap % 2] = (int16_t)(weight >> LOW_BITS);
            pair->low[tap % 2] = (int16_t)(weight & ((1 << LOW_BITS) - 1));
        }
    }
    free(exact);
    return true;
}

/* Eight sums under way. */
typedef struct {
    __m256i high, low;
} Sums;

INLINE_AVX2 Sums no_sums(void) { return (Sums){_mm256_setzero_si256(), _mm256_set1_epi32(1 << (WEIGHT_BITS - 1))}; }

/* `inputs` has two 16-bit values for each sum. */
INLINE_AVX2 void add_pair(Sums *sums, __m256i inputs, const Pair *pair) {
    int32_t both[2];
    memcpy(both, pair, sizeof both);
    sums->high = _mm256_add_epi32(sums->high, _mm256_madd_epi16(inputs, _mm256_set1_epi32(both[0])));
    sums->low = _mm256_add_epi32(sums->low, _mm256_madd_epi16(inputs, _mm256_set1_epi32(both[1])));
}

INLINE_AVX2 __m256i rounded(Sums sums) {
    return _mm256_srai_epi32(_mm256_add_epi32(_mm256_slli_epi32(sums.high, LOW_BITS), sums.low), WEIGHT_BITS);
}

INLINE_AVX2 __m256i clipped(__m256i a, __m256i b, __m256i c, __m256i d) {
    return _mm256_packus_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
}

/* 32 bytes of one row of the result. */
INLINE_AVX2 __m256i down(const uint8_t **rows, ptrdiff_t x, const Pair *weights, ptrdiff_t pairs) {
    const __m256i zero = _mm256_setzero_si256();
    Sums a = no_sums(), b = a, c = a, d = a;
    for (ptrdiff_t pair = 0; pair < pairs; pair++) {
        const __m256i upper = _mm256_loadu_si256((const __m256i *)(rows[2 * pair] + x));
        const __m256i lower = _mm256_loadu_si256((const __m256i *)(rows[2 * pair + 1] + x));
        const __m256i left = _mm256_unpacklo_epi8(upper, lower), right = _mm256_unpackhi_epi8(upper, lower);
        add_pair(&a, _mm256_unpacklo_epi8(left, zero), &weights[pair]);
        add_pair(&b, _mm256_unpackhi_epi8(left, zero), &weights[pair]);
        add_pair(&c, _mm256_unpacklo_epi8(right, zero), &weights[pair]);
        add_pair(&d, _mm256_unpackhi_epi8(right, zero), &weights[pair]);
    }
    return clipped(rounded(a), rounded(b), rounded(c), rounded(d));
}

static uint8_t one_byte_down(const uint8_t **rows, ptrdiff_t x, const Pair *weights, ptrdiff_t pairs) {
    int64_t sum = 1 << (WEIGHT_BITS - 1);
    for (ptrdiff_t tap = 0; tap < 2 * pairs; tap++)
        sum +=
            rows[tap][x] * (weights[tap / 2].high[tap % 2] * (int64_t)(1 << LOW_BITS) + weights[tap / 2].low[tap % 2]);
    sum >>= WEIGHT_BITS;
    return sum < 0 ? 0 : sum > 255 ? 255 : (uint8_t)sum;
}

/* The images have one width and depth, and the source is not mirrored. */
AVX2 static bool vertical_pass(const Image *target, const Image *source, Filter filter) {
    __attribute__((cleanup(free_axis))) Axis axis = {0};
    const uint8_t **rows;
    if (!plan_axis(&axis, source->height, target->height, filter) || !(rows = malloc(2 * axis.pairs * sizeof *rows)))
        return false;
    const ptrdiff_t length = source->width * source->depth, last = source->height - 1, pairs = axis.pairs;
    for (ptrdiff_t y = 0; y < target->height; y++) {
        const Pair *weights = axis.weights + y * pairs;
        uint8_t *to = row_of(target, y);
        for (ptrdiff_t tap = 0, from = axis.first[y]; tap < 2 * pairs; tap++, from++)
            rows[tap] = row_of(source, from < last ? from : last);
        for (ptrdiff_t x = 0; length < 32 && x < length; x++)
            to[x] = one_byte_down(rows, x, weights, pairs);
        for (ptrdiff_t next = 0; length >= 32 && next < length; next += 32) {
            const ptrdiff_t x = next < length - 32 ? next : length - 32;
            _mm256_storeu_si256((__m256i *)(to + x), down(rows, x, weights, pairs));
        }
    }
    free(rows);
    return true;
}

/* Two lines of pixels that are filtered together, one in each half of a vector. */
typedef struct {
    const uint8_t *upper, *lower;
    ptrdiff_t depth;
    __m256i first_pair, second_pair; /* which of four pixels' bytes go where, for add_pair() */
} Lines;

/* One pixel of the result in each line. */
INLINE_AVX2 __m256i across(const Lines *lines, const Axis *axis, ptrdiff_t x, ptrdiff_t pairs) {
    const Pair *weights = axis->weights + x * pairs;
    Sums sums = no_sums();
    for (ptrdiff_t pair = 0, at = axis->first[x] * lines->depth; pair < pairs; pair += 2, at += 4 * lines->depth) {
        __m256i four = _mm256_loadu2_m128i((const __m128i *)(lines->lower + at), (const __m128i *)(lines->upper + at));
        add_pair(&sums, _mm256_shuffle_epi8(four, lines->first_pair), &weights[pair]);
        if (pair + 1 < pairs)
            add_pair(&sums, _mm256_shuffle_epi8(four, lines->second_pair), &weights[pair + 1]);
    }
    return rounded(sums);
}

INLINE_AVX2 void filter_lines(uint8_t *upper, uint8_t *lower, ptrdiff_t width, Lines lines, Axis axis,
                              ptrdiff_t pairs) {
    for (ptrdiff_t x = 0; x < width; x += GROUP)
        _mm256_storeu2_m128i((__m128i *)(lower + 4 * x), (__m128i *)(upper + 4 * x),
                             clipped(across(&lines, &axis, x, pairs), across(&lines, &axis, x + 1, pairs),
                                     across(&lines, &axis, x + 2, pairs), across(&lines, &axis, x + 3, pairs)));
}

AVX2 static __m256i pair_of_pixels(ptrdiff_t first, ptrdiff_t depth, int channels) {
    int8_t order[16];
    for (int i = 0; i < 16; i++) /* -1 gives a zero */
        order[i] = i % 2 || i / 4 >= channels ? -1 : (int8_t)((first + i / 2 % 2) * depth + i / 4);
    return _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)order));
}

/* Fills a line from row y on. A line of grey has four rows, as if they were the channels of one. */
AVX2 static void read_line(uint8_t *line, const Image *source, ptrdiff_t y) {
    const ptrdiff_t last = source->height - 1, stride = source->pixel_stride, width = source->width;
    if (source->depth > 1) {
        copy_row(line, source->depth, source, y < last ? y : last, 0);
        return;
    }
    const uint8_t *rows[4];
    for (int i = 0; i < 4; i++)
        rows[i] = row_of(source, y + i < last ? y + i : last);
    for (ptrdiff_t x = 0; x < width; x++)
        for (int i = 0; i < 4; i++)
            line[4 * x + i] = rows[i][x * stride];
}

AVX2 static void write_line(const Image *target, ptrdiff_t y, const uint8_t *restrict line) {
    const ptrdiff_t width = target->width;
    if (target->depth > 1 && y < target->height)
        memcpy(row_of(target, y), line, 4 * width);
    for (int i = 0; target->depth == 1 && i < 4 && y + i < target->height; i++) {
        uint8_t *to = row_of(target, y + i);
        for (ptrdiff_t x = 0; x < width; x++)
            to[x] = line[4 * x + i];
    }
}

/* The images have one height. Rows go through lines with room to spare, so no load or store passes an image's end. */
AVX2 static bool horizontal_pass(const Image *target, const Image *source, Filter filter) {
    __attribute__((cleanup(free_axis))) Axis axis = {0};
    if (!plan_axis(&axis, source->width, target->width, filter))
        return false;
    const bool is_grey = source->depth == 1;
    const ptrdiff_t depth = is_grey ? 4 : source->depth, rows = is_grey ? 4 : 1, width = target->width;
    const ptrdiff_t in_bytes = 4 * (source->width + 2 * axis.pairs + 4), out_bytes = 4 * (width + GROUP);
    uint8_t *in = calloc(2, in_bytes + out_bytes);
    if (!in)
        return false;
    uint8_t *upper = in + 2 * in_bytes, *lower = upper + out_bytes;
    const Lines lines = {in, in + in_bytes, depth, pair_of_pixels(0, depth, 3 + is_grey),
                         pair_of_pixels(2, depth, 3 + is_grey)};
    for (ptrdiff_t y = 0; y < source->height; y += 2 * rows) {
        read_line(in, source, y), read_line(in + in_bytes, source, y + rows);
        switch (axis.pairs) { /* so that the usual counts are unrolled */
        case 1:
            filter_lines(upper, lower, width, lines, axis, 1);
            break;
        case 2:
            filter_lines(upper, lower, width, lines, axis, 2);
            break;
        case 3:
            filter_lines(upper, lower, width, lines, axis, 3);
            break;
        case 4:
            filter_lines(upper, lower, width, lines, axis, 4);
            break;
        default:
            filter_lines(upper, lower, width, lines, axis, axis.pairs);
        }
        write_line(target, y, upper), write_line(target, y + rows, lower);
    }
    free(in);
    return true;
}

static Image new_image(ptrdiff_t height, ptrdiff_t width, ptrdiff_t depth) {
    return (Image){malloc(height * width * depth), height, width, depth, width * depth, depth};
}

static void free_image(Image *image) { free(image->data); }

bool resize_image(const Image *target, const Image *source, Filter filter, bool is_vertical_first) {
    __attribute__((cleanup(free_image))) Image between = {0}, forwards = {0};
    const bool keeps_width = target->width == source->width;
    if (target->height == source->height)
        return horizontal_pass(target, source, filter);
    if (!keeps_width && !is_vertical_first) {
        between = new_image(source->height, target->width, target->depth);
        return between.data && horizontal_pass(&between, source, filter) && vertical_pass(target, &between, filter);
    }
    if (source->pixel_stride < 0) {
        if (!(forwards = new_image(source->height, source->width, source->depth)).data)
            return false;
        copy_image(&forwards, source, 0);
        source = &forwards;
    }
    /* A horizontal pass that keeps the width changes no value, and gives the target its depth and padding. */
    between = new_image(target->height, source->width, source->depth);
    return between.data && vertical_pass(&between, source, filter) &&
           horizontal_pass(target, &between, keeps_width ? BILINEAR : filter);
}
#endif
