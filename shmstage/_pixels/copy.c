/* Copying an image, which may mirror it and add or drop each pixel's fourth byte. */
#include "pixels.h"

#include <string.h>

#ifdef __x86_64__
/* Each of these does the first pixels of a row, as many as it can without passing either end, and returns the count. */

AVX2 static ptrdiff_t pad_avx2(uint8_t *to, const uint8_t *from, ptrdiff_t width, bool is_mirrored, uint8_t padding) {
    const __m256i fill = _mm256_set1_epi32((int)((uint32_t)padding << 24));
    /* Eight pixels are 24 bytes. One half of the vector is loaded from their first 16, and one from their last. */
    const __m256i forwards = _mm256_setr_epi8(0, 1, 2, -1, 3, 4, 5, -1, 6, 7, 8, -1, 9, 10, 11, -1, 4, 5, 6, -1, 7, 8,
                                              9, -1, 10, 11, 12, -1, 13, 14, 15, -1);
    const __m256i backwards = _mm256_setr_epi32(7, 6, 5, 4, 3, 2, 1, 0);
    ptrdiff_t x = 0;
    for (; x + 8 <= width; x += 8) {
        const uint8_t *first = is_mirrored ? from - 3 * (x + 7) : from + 3 * x;
        __m256i bytes = _mm256_loadu2_m128i((const __m128i *)(first + 8), (const __m128i *)first);
        __m256i pixels = _mm256_or_si256(_mm256_shuffle_epi8(bytes, forwards), fill);
        _mm256_storeu_si256((__m256i *)(to + 4 * x),
                            is_mirrored ? _mm256_permutevar8x32_epi32(pixels, backwards) : pixels);
    }
    return x;
}

AVX2 static ptrdiff_t unpad_avx2(uint8_t *to, const uint8_t *from, ptrdiff_t width, uint8_t padding, bool *is_even) {
    const __m256i fill = _mm256_set1_epi8((char)padding);
    const __m256i colours =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0));
    const __m256i joined = _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 0, 0);
    __m256i differences = _mm256_setzero_si256();
    ptrdiff_t x = 0;
    for (; x + 11 <= width; x += 8) { /* a store has 8 bytes to spare, which the next overwrites */
        __m256i pixels = _mm256_loadu_si256((const __m256i *)(from + 4 * x));
        differences = _mm256_or_si256(differences, _mm256_xor_si256(pixels, fill));
        _mm256_storeu_si256((__m256i *)(to + 3 * x),
                            _mm256_permutevar8x32_epi32(_mm256_shuffle_epi8(pixels, colours), joined));
    }
    *is_even = _mm256_testz_si256(differences, _mm256_set1_epi32((int)0xff000000));
    return x;
}

AVX2 static ptrdiff_t mirror_avx2(uint8_t *to, const uint8_t *from, ptrdiff_t width) {
    const __m256i backwards = _mm256_setr_epi32(7, 6, 5, 4, 3, 2, 1, 0);
    ptrdiff_t x = 0;
    for (; x + 8 <= width; x += 8) {
        __m256i pixels = _mm256_loadu_si256((const __m256i *)(from - 4 * (x + 7)));
        _mm256_storeu_si256((__m256i *)(to + 4 * x), _mm256_permutevar8x32_epi32(pixels, backwards));
    }
    return x;
}
#endif

bool copy_row(uint8_t *to, ptrdiff_t depth, const Image *source, ptrdiff_t y, uint8_t padding) {
    const uint8_t *from = row_of(source, y);
    const ptrdiff_t width = source->width, stride = source->pixel_stride, given = source->depth;
    prefetch_row(source, y + 4);
    if (stride == depth) {
        memcpy(to, from, width * depth);
        return true;
    }
    bool is_even = true;
    ptrdiff_t x = 0;
#ifdef __x86_64__
    if (has_avx2())
        x = given == 3 && depth == 4     ? pad_avx2(to, from, width, stride < 0, padding)
            : stride == 4 && depth == 3  ? unpad_avx2(to, from, width, padding, &is_even)
            : stride == -4 && depth == 4 ? mirror_avx2(to, from, width)
                                         : 0;
#endif
    for (to += x * depth; x < width; x++, to += depth) {
        const uint8_t *pixel = from + x * stride;
        if (depth < 3) {
            to[0] = pixel[0], to[depth - 1] = pixel[depth - 1];
            continue;
        }
        memcpy(to, pixel, 3);
        if (depth == 4)
            to[3] = given == 4 ? pixel[3] : padding;
        else if (given == 4)
            is_even &= pixel[3] == padding;
    }
    return is_even;
}

bool copy_image(const Image *target, const Image *source, uint8_t padding) {
    bool is_even = true;
    for (ptrdiff_t y = 0; y < source->height; y++)
        is_even &= copy_row(row_of(target, y), target->depth, source, y, padding);
    return is_even;
}
