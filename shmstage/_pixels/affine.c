/* Pillow's affine transform of RGB images, bilinear and bicubic, with the same bytes.
 *
 * Pillow works in doubles and cuts off the fraction, so the order of the operations is part of the result. Here a
 * vector holds the channels of one pixel. */
#include "pixels.h"

#ifdef __x86_64__
#include <string.h>

INLINE_AVX2 __m256d pixel_at(const uint8_t *row, ptrdiff_t x) {
    int32_t bytes;
    memcpy(&bytes, row + 4 * x, sizeof bytes);
    return _mm256_cvtepi32_pd(_mm_cvtepu8_epi32(_mm_cvtsi32_si128(bytes)));
}

INLINE_AVX2 __m256d linear(__m256d a, __m256d b, __m256d t) { return a + (b - a) * t; }

INLINE_AVX2 __m256d cubic(const __m256d *v, __m256d t) {
    return v[1] + t * ((v[2] - v[0]) + t * ((2 * (v[0] - v[1]) + v[2] - v[3]) + t * (v[1] - v[0] - v[2] + v[3])));
}

static inline ptrdiff_t clamp(ptrdiff_t at, ptrdiff_t size) { return at < 0 ? 0 : at < size ? at : size - 1; }

/* The value at a place, in pixels from the centre of the top left one. `taps` is 2 or 4. */
INLINE_AVX2 __m256d sample(const Image *source, double x, double y, int taps) {
    const double left = __builtin_floor(x), top = __builtin_floor(y);
    const __m256d across = _mm256_set1_pd(x - left), down = _mm256_set1_pd(y - top);
    ptrdiff_t columns[4];
    __m256d rows[4], v[4];
    for (int i = 0; i < taps; i++)
        columns[i] = clamp((ptrdiff_t)left + i + 1 - taps / 2, source->width);
    for (int j = 0; j < taps; j++) {
        const uint8_t *row = row_of(source, clamp((ptrdiff_t)top + j + 1 - taps / 2, source->height));
        for (int i = 0; i < taps; i++)
            v[i] = pixel_at(row, columns[i]);
        rows[j] = taps == 2 ? linear(v[0], v[1], across) : cubic(v, across);
    }
    return taps == 2 ? linear(rows[0], rows[1], down) : cubic(rows, down);
}

INLINE_AVX2 void transform(Image target, Image source, const double *matrix, bool clears, int taps) {
    const double a = matrix[0], b = matrix[1], c = matrix[2], d = matrix[3], e = matrix[4], f = matrix[5];
    for (ptrdiff_t row = 0; row < target.height; row++) {
        uint8_t *to = row_of(&target, row);
        for (ptrdiff_t column = 0; column < target.width; column++, to += 4) {
            const double x = a * (column + 0.5) + b * (row + 0.5) + c, y = d * (column + 0.5) + e * (row + 0.5) + f;
            if (x >= 0 && x < source.width && y >= 0 && y < source.height) {
                const __m128i whole = _mm256_cvttpd_epi32(sample(&source, x - 0.5, y - 0.5, taps));
                const int32_t bytes = _mm_cvtsi128_si32(_mm_packus_epi16(_mm_packs_epi32(whole, whole), whole));
                memcpy(to, &bytes, 3);
            } else if (clears) {
                memset(to, 0, 4);
            }
        }
    }
}

AVX2 void transform_image(const Image *target, const Image *source, const double *matrix, Filter filter, bool clears) {
    if (filter == BILINEAR)
        transform(*target, *source, matrix, clears, 2);
    else
        transform(*target, *source, matrix, clears, 4);
}
#endif
