/* Copying payloads, and the one padder: both batch dequeues and the loader use it. */
#include "storage.h"

#include <string.h>

void copy_payload(void *to, const void *from, u64 nbytes) {
    CRASH_POINT();
    memcpy(to, from, nbytes);
}

/* `padding` is one item, or NULL for zeros. */
static void fill(char *to, u64 nbytes, u64 item_size, const char *padding) {
    if (!padding || !nbytes) {
        memset(to, 0, nbytes);
        return;
    }
    memcpy(to, padding, item_size);
    for (u64 done = item_size; done < nbytes; done *= 2)
        memcpy(to + done, to, MIN(done, nbytes - done));
}

void copy_padded(char *to, const i64 *to_dims, const char *from, const i64 *from_dims, unsigned rank, u64 item_size,
                 const char *padding) {
    if (!rank) {
        memcpy(to, from, item_size);
        return;
    }
    u64 to_row = item_size, from_row = item_size, rows = (u64)from_dims[0];
    for (unsigned axis = 1; axis < rank; axis++) {
        to_row *= (u64)to_dims[axis];
        from_row *= (u64)from_dims[axis];
    }
    if (!from_row)
        rows = 0;
    if (to_row == from_row)
        memcpy(to, from, rows * to_row);
    else
        for (u64 i = 0; i < rows; i++)
            copy_padded(to + i * to_row, to_dims + 1, from + i * from_row, from_dims + 1, rank - 1, item_size, padding);
    fill(to + rows * to_row, ((u64)to_dims[0] - rows) * to_row, item_size, padding);
}
