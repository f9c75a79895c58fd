/* Formatting a new segment, and recognising an existing one. A segment is formatted before it has a
 * name, and is read with pread before it is mapped, so neither step can meet a half-built one. */
#include "engine.h"

#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define DESCRIPTION_LIMIT (64 * MIB)
#define FIRST_HEAP (48 * KIB)

static u64 fnv1a(u64 hash, const void *data, u64 length) {
    for (const unsigned char *byte = data; length--; byte++)
        hash = (hash ^ *byte) * 0x100000001b3;
    return hash;
}

static u64 checksum(const Identity *identity, const char *description) {
    u64 hash = fnv1a(0xcbf29ce484222325, &identity->range, sizeof *identity - offsetof(Identity, range));
    return fnv1a(hash, description, identity->description_length);
}

static u64 heap_start(const Identity *identity) {
    return round_up(sizeof(Header) + identity->description_length, LINE);
}

/* `address` maps an empty file, and becomes `s->h` once it has pages. */
Status segment_format(Segment *s, void *address, Identity identity, const char *description) {
    memcpy(identity.magic, FORMAT_MAGIC, sizeof identity.magic);
    identity.version = FORMAT_VERSION;
    identity.heap_start = heap_start(&identity);
    identity.checksum = checksum(&identity, description);
    s->detail = identity.heap_start + FIRST_HEAP + LINE;
    if (s->detail > s->range || identity.description_length > DESCRIPTION_LIMIT)
        return ST_NO_RANGE;
    if (!os_commit(s, 0, s->detail))
        return ST_NO_SPACE;

    Header *h = s->h = address;
    h->identity = identity;
    h->extent = s->detail;
    h->peak_since = os_now();
    memcpy(h + 1, description, identity.description_length);
    s->journal = h->journals;
    Block *warm = AT(s, identity.heap_start);
    bins_insert(s, warm, FIRST_HEAP, 0);
    bins_insert(s, block_after(s, warm), s->range - identity.heap_start - FIRST_HEAP, BLOCK_COLD);
    Status status = ticket_ensure(s);
    journal_commit(s);
    return status;
}

/* On success the caller frees `*description`. */
const char *segment_identify(int fd, Identity *identity, char **description) {
    u64 extent;
    struct stat file;
    if (pread(fd, identity, sizeof *identity, 0) != sizeof *identity ||
        memcmp(identity->magic, FORMAT_MAGIC, sizeof identity->magic))
        return "it is not a shmstage segment";
    if (identity->version > FORMAT_VERSION)
        return "its format is newer than this release reads (upgrade shmstage)";
    if (identity->version != FORMAT_VERSION || identity->description_length > DESCRIPTION_LIMIT)
        return "its header is damaged";
    /* The extent is read first: the file only grows, and does so before the extent. */
    if (pread(fd, &extent, sizeof extent, offsetof(Header, extent)) != sizeof extent || fstat(fd, &file) ||
        (u64)file.st_size < MAX(extent, heap_start(identity) + FIRST_HEAP))
        return "it has been truncated";
    ssize_t length = (ssize_t)identity->description_length;
    if (!(*description = malloc((size_t)length + 1)))
        return "there is no memory to read its description";
    if (pread(fd, *description, (size_t)length, sizeof(Header)) == length &&
        identity->checksum == checksum(identity, *description) && identity->heap_start == heap_start(identity) &&
        identity->key_components <= COMPONENT_LIMIT && identity->heap_start < extent && extent <= identity->range)
        return NULL;
    free(*description);
    return "its header is damaged";
}
