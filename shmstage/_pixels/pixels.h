/* Loops over the pixels of images. They know nothing of the engine, and only module.c knows Python. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __x86_64__
#include <immintrin.h>
/* The rest is built for any x86-64, so a function with this attribute may run only if has_avx2(). */
#define AVX2 __attribute__((target("avx2")))
#define INLINE_AVX2 static inline __attribute__((target("avx2"), always_inline))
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

/* The target has the source's channels, 1 or 3, either as whole planes or side by side in each pixel. */
void look_up_image(float *target, const Image *source, const float *table, bool is_planar);
void split_planes(uint32_t *to, const uint32_t *from, ptrdiff_t pixels);

typedef enum { LANCZOS = 1, BILINEAR, BICUBIC } Filter; /* Pillow's numbers */

/* These need has_avx2(). _pixels.pyi describes them. The first returns false if there is no memory. */
bool resize_image(const Image *target, const Image *source, Filter filter, bool is_vertical_first);
void transform_image(const Image *target, const Image *source, const double *matrix, Filter filter, bool clears);
