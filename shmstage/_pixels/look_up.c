/* From an image's bytes to floats, by a table of 256 values for each channel; and from pixels of floats to planes. */
#include "pixels.h"

static inline __attribute__((always_inline)) void rgb_row(float *restrict to, ptrdiff_t plane, ptrdiff_t step,
                                                          const uint8_t *restrict from, ptrdiff_t stride,
                                                          ptrdiff_t width, const float *restrict table) {
#pragma GCC unroll 4
    for (ptrdiff_t x = 0; x < width; x++, from += stride, to += step) {
        to[0] = table[from[0]];
        to[plane] = table[256 + from[1]];
        to[2 * plane] = table[512 + from[2]];
    }
}

void look_up_image(float *target, const Image *source, const float *table, bool is_planar) {
    const ptrdiff_t width = source->width, stride = source->pixel_stride;
    for (ptrdiff_t y = 0; y < source->height; y++) {
        const uint8_t *from = row_of(source, y);
        prefetch_row(source, y + 4);
        if (source->depth == 1)
            for (ptrdiff_t x = 0; x < width; x++)
                target[y * width + x] = table[from[x * stride]];
        else if (is_planar)
            rgb_row(target + y * width, source->height * width, 1, from, stride, width, table);
        else
            rgb_row(target + 3 * y * width, 1, 3, from, stride, width, table);
    }
}

static inline __attribute__((always_inline)) void split(uint32_t *restrict red, uint32_t *restrict green,
                                                        uint32_t *restrict blue, const uint32_t *restrict from,
                                                        ptrdiff_t pixels) {
    for (ptrdiff_t i = 0; i < pixels; i++)
        red[i] = from[3 * i], green[i] = from[3 * i + 1], blue[i] = from[3 * i + 2];
}

#ifdef __x86_64__
AVX2 static void split_avx2(uint32_t *to, const uint32_t *from, ptrdiff_t pixels) {
    split(to, to + pixels, to + 2 * pixels, from, pixels);
}
#endif

void split_planes(uint32_t *to, const uint32_t *from, ptrdiff_t pixels) {
#ifdef __x86_64__
    if (has_avx2())
        split_avx2(to, from, pixels);
    else
#endif
        split(to, to + pixels, to + 2 * pixels, from, pixels);
}
