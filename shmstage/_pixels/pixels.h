/* Loops over the pixels of images. They know nothing of the engine, and only module.c knows Python. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __x86_64__
#include <immintrin.h>
/* The rest is built for any x86-64, so a function with this attribute may run only if has_avx2(). */
#define AVX2 __attribute__((target("avx2")))
static inline bool has_avx2(void) { return __builtin_cpu_supports("avx2"); }
#else
static inline bool has_avx2(void) { return false; }
#endif

typedef struct {
    uint8_t *data; /* the top left pixel */
    ptrdiff_t height, width, depth;
    ptrdiff_t row_stride;   /* in bytes, and negative if the image is upside down */
    ptrdiff_t pixel_stride; /* depth, or -depth if it is mirrored */
} Image;

static inline uint8_t *row_of(const Image *image, ptrdiff_t y) { return image->data + y * image->row_stride; }

/* Asks for a row that will be needed soon. A cached image comes from main memory, in pages that lie apart. */
static inline void prefetch_row(const Image *image, ptrdiff_t y) {
    if (y >= image->height)
        return;
    const uint8_t *first = row_of(image, y) + (image->pixel_stride < 0 ? (image->width - 1) * image->pixel_stride : 0);
    for (ptrdiff_t offset = 0; offset < image->width * image->depth && offset < 4096; offset += 64)
        __builtin_prefetch(first + offset);
}

/* Copies one row to pixels of this depth. It returns false if it has dropped a fourth byte that is not `padding`. */
bool copy_row(uint8_t *to, ptrdiff_t depth, const Image *source, ptrdiff_t y, uint8_t padding);
bool copy_image(const Image *target, const Image *source, uint8_t padding);
