/* The numbers that stored segments depend on. A build fails here if a change to layout.h would misread them.
 * Add to this file when a feature takes up spare room, and never change a number in it. */
#pragma once

#define FROZEN(fact) _Static_assert(fact, "stored segments depend on this: see docs/format.md")
#define IS_AT(type, field, offset) (offsetof(type, field) == offset)

/* Format 1 */
FROZEN(sizeof(Block) == 32 && IS_AT(Block, size, 0) && IS_AT(Block, before, 8) && IS_AT(Block, next, 16) &&
       IS_AT(Block, prev, 24) && IS_AT(Block, purged_to, 24));
FROZEN(sizeof(Record) == 64 && IS_AT(Record, size, 0) && IS_AT(Record, before, 8) && IS_AT(Record, holders, 16) &&
       IS_AT(Record, next_part, 16) && IS_AT(Record, cost, 24) && IS_AT(Record, next_in_batch, 32) &&
       IS_AT(Record, later_parts, 40) && IS_AT(Record, key, 48) && IS_AT(Record, fields, 56) &&
       IS_AT(Record, flags, 60));
FROZEN(sizeof(Field) == 24 && IS_AT(Field, index, 0) && IS_AT(Field, rank, 2) && IS_AT(Field, variable, 3) &&
       IS_AT(Field, text_length, 4) && IS_AT(Field, offset, 8) && IS_AT(Field, nbytes, 16) && IS_AT(Field, dims, 24));
FROZEN(sizeof(Node) == 512 && IS_AT(Node, count, 32) && IS_AT(Node, level, 40) && IS_AT(Node, keys, 48) &&
       IS_AT(Node, values, 280));
FROZEN(sizeof(Ticket) == 192 && IS_AT(Ticket, kind, 0) && IS_AT(Ticket, flags, 8) && IS_AT(Ticket, owner, 16) &&
       IS_AT(Ticket, next, 24) && IS_AT(Ticket, prev, 32) && IS_AT(Ticket, record, 40) &&
       IS_AT(Ticket, traceback, 40) && IS_AT(Ticket, elements, 48) && IS_AT(Ticket, bytes, 56) &&
       IS_AT(Ticket, traceback_length, 56) && IS_AT(Ticket, next_bytes, 64) && IS_AT(Ticket, key, 72) &&
       IS_AT(Ticket, position, 72) && IS_AT(Ticket, pid, 72) && IS_AT(Ticket, since, 80) &&
       IS_AT(Ticket, notifier, 88) && IS_AT(Ticket, ready_since, 96) && IS_AT(Ticket, woken, 104) &&
       IS_AT(Ticket, outcome, 112) && IS_AT(Ticket, semaphore, 160));
FROZEN(sizeof(List) == 16 && IS_AT(List, first, 0) && IS_AT(List, last, 8));
FROZEN(sizeof(Peer) == 32 && IS_AT(Peer, owner, 0) && IS_AT(Peer, pid, 8) && IS_AT(Peer, pid_namespace, 12) &&
       IS_AT(Peer, missed_key, 16) && IS_AT(Peer, has_missed, 24) && IS_AT(Peer, detached, 28));
FROZEN(sizeof(Identity) == 80 && IS_AT(Identity, magic, 0) && IS_AT(Identity, version, 8) &&
       IS_AT(Identity, checksum, 16) && IS_AT(Identity, range, 24) && IS_AT(Identity, heap_start, 32) &&
       IS_AT(Identity, description_length, 40) && IS_AT(Identity, capacity, 48) && IS_AT(Identity, memory_limit, 56) &&
       IS_AT(Identity, producers, 64) && IS_AT(Identity, key_components, 72));
FROZEN(sizeof(Journal) == 4096 && IS_AT(Journal, count, 0) && IS_AT(Journal, entries[0].offset, 16) &&
       IS_AT(Journal, entries[0].old, 24));
FROZEN(sizeof(Bins) == 2600 && IS_AT(Bins, occupied, 0) && IS_AT(Bins, first, 40));
FROZEN(sizeof(Header) == 105728 && IS_AT(Header, identity, 0) && IS_AT(Header, unlinked, 80) &&
       IS_AT(Header, extent, 88) && IS_AT(Header, peers_used, 96) && IS_AT(Header, lock, 128) &&
       IS_AT(Header, needs_cleanup, 136) && IS_AT(Header, shown.size, 144) && IS_AT(Header, shown.incomplete, 152) &&
       IS_AT(Header, shown.nbytes, 160) && IS_AT(Header, shown.total_in, 168) && IS_AT(Header, shown.total_out, 176) &&
       IS_AT(Header, shown.closed, 184) && IS_AT(Header, count, 256) && IS_AT(Header, nbytes, 264) &&
       IS_AT(Header, total_in, 272) && IS_AT(Header, total_out, 280) && IS_AT(Header, bytes_in, 288) &&
       IS_AT(Header, bytes_out, 296) && IS_AT(Header, reserved, 304) && IS_AT(Header, cached, 312) &&
       IS_AT(Header, claimed, 384) && IS_AT(Header, claimed_bytes, 392) && IS_AT(Header, ring, 400) &&
       IS_AT(Header, ring_size, 408) && IS_AT(Header, closed, 416) && IS_AT(Header, garbage, 424) &&
       IS_AT(Header, retired, 432) && IS_AT(Header, incomplete, 440) && IS_AT(Header, lists, 448) &&
       IS_AT(Header, complete_index, 560) && IS_AT(Header, incomplete_index, 568) && IS_AT(Header, free_tickets, 576) &&
       IS_AT(Header, slab_count, 584) && IS_AT(Header, slabs, 592) && IS_AT(Header, clearing, 816) &&
       IS_AT(Header, closed_by, 824) && IS_AT(Header, closed_at, 832) && IS_AT(Header, producers_done, 840) &&
       IS_AT(Header, writers_blocked, 848) && IS_AT(Header, readers_blocked, 856) && IS_AT(Header, used, 864) &&
       IS_AT(Header, warm, 872) && IS_AT(Header, peak, 880) && IS_AT(Header, last_peak, 888) &&
       IS_AT(Header, peak_since, 896) && IS_AT(Header, quick, 904) && IS_AT(Header, bins, 2056) &&
       IS_AT(Header, next_sweep, 7296) && IS_AT(Header, role_word, 7360) && IS_AT(Header, journals, 7424) &&
       IS_AT(Header, peers, 40192));
FROZEN(LINE == 64 && PEER_LIMIT == 2048 && COMPONENT_LIMIT == 1024 && RANK_LIMIT == 32 && MASK_WORDS == 16 &&
       JOURNALS == 8 && JOURNAL_ENTRIES == 255 && BINS == 320 && QUICK_CLASSES == 144 && SLAB_LIMIT == 28 &&
       FIRST_SLAB_TICKETS == 64 && NODE_KEYS == 29);
FROZEN(BLOCK_FREE == 1 && BLOCK_COLD == 2 && RECORD_SINGLE == 1 && RECORD_ML_DTYPES == 2);
FROZEN(TICKET_FREE == 0 && TICKET_WRITER == 1 && TICKET_READER == 2 && TICKET_WATCHER == 3 && TICKET_RESERVATION == 4 &&
       TICKET_PRODUCER == 5 && TICKET_LOST == 6 && TICKET_VIEW == 7 && TICKET_PEEK == 8 && TICKET_BATCH == 9 &&
       TICKET_NOTIFIER == 10 && HEADER_LISTS == 7);
FROZEN(WANT_BATCH == 1 && WANT_UP_TO == 2 && WANT_PEEK == 4 && WANT_URGENT == 8 && OUTCOME_HELD == 0 &&
       OUTCOME_ABANDONED == 1 && OUTCOME_PINNED == 2 && OUTCOME_ABORTED == 4);
FROZEN(PEER_LIVE == 2048 && PEER_GENERATION == 4096 && NOBODY == 2048 && BYTE_ATTACHED == 0 && BYTE_REMOVING == 1 &&
       BYTE_ROLE == 2 && BYTE_TURN == 3 && OPEN == 0 && CLOSED == 1 && CANCELLED == 2);
FROZEN(ONE_HOLDER == 1 && ONE_PEEKER == 0x100000001);

/* Format 2 */
FROZEN(sizeof(Extension) == 4096 && IS_AT(Extension, features, 0) && IS_AT(Extension, lists, 128) &&
       IS_AT(Extension, counters, 2048));
FROZEN(FIRST_EXTENSION_KIND == 16 && EXTENSION_LISTS == 16 && BYTE_CREATING == 4 && FEATURE_WHOLE_KEYS == 1);
FROZEN(IS_AT(Extension, late_slabs, 384) && IS_AT(Extension, clears, 832) && sizeof(FreeTickets) == 16 &&
       IS_AT(FreeTickets, count, 8) && IS_AT(Ticket, late_slab, 120) && KEPT_SLABS == 5 && BYTE_SCANNING == 5);
FROZEN(IS_AT(Extension, awaited_subscriptions, 8) && IS_AT(Extension, leased, 840) && IS_AT(Extension, returned, 848) &&
       IS_AT(Extension, disordered, 856) && IS_AT(Extension, discard_index, 864) && IS_AT(Extension, discards, 872) &&
       IS_AT(Extension, newest, 880) && IS_AT(Extension, subscriptions, 888) &&
       IS_AT(Extension, subscriptions_met, 896) && IS_AT(Record, unread_by, 32) && IS_AT(Record, serial, 48) &&
       IS_AT(Ticket, serial, 72));
FROZEN(TICKET_LEASE == 11 && TICKET_DISCARD == 12 && TICKET_SUBSCRIPTION == 16 && TICKET_CONSUMER == 17 &&
       TICKET_LAST_CONSUMER == 18 && WANT_LATEST == 64 && ENDED_WELL == 128 && OUTCOME_ACKED == 16 &&
       RECORD_DISCARDED == 4 && RECORD_LEASED_ONCE == 256 && FEATURE_BROADCAST == 2 &&
       FIRST_KEY_BYTE == 0x2000000000000000);
FROZEN(IS_AT(Extension, fast_path_size, 904) && IS_AT(Extension, free_list, 912) &&
       IS_AT(Extension, oldest_spare, 920) && IS_AT(Extension, spares, 928) && IS_AT(Extension, counted, 936) &&
       IS_AT(Extension, sides, 2176) && sizeof(Progress) == 16 && IS_AT(Progress, bytes, 8) &&
       FREE_LIST_CELLS == 2048 && FEATURE_FAST_PATH == 4);
FROZEN(sizeof(Side) == 256 && IS_AT(Side, lock, 0) && IS_AT(Side, seen, 8) && IS_AT(Side, lead_to_wait, 24) &&
       IS_AT(Side, lead_to_fallback, 32) && IS_AT(Side, byte_lead, 40) && IS_AT(Side, first_serial, 48) &&
       IS_AT(Side, first_spare, 56) && IS_AT(Side, elements, 128) && IS_AT(Side, bytes, 136) && SIDE_PUT == 0 &&
       SIDE_GET == 1 && SIDE_SHUT == 0 && SIDE_PAUSED == 1 && SIDE_FREE == 2);
FROZEN(IS_AT(Side, acked, 64) && IS_AT(Side, leased_record, 72) && IS_AT(Side, leased_at, 80));

FROZEN(IS_AT(Extension, dropped, 1200) && IS_AT(Extension, overflowing, 1208) && IS_AT(Extension, with_depth, 1216) &&
       IS_AT(Extension, history, 1224) && WANT_DEPTH == 2048 && FEATURE_DROPS_OLDEST == 16 && FEATURE_DEPTH == 32 &&
       FEATURE_ARRAY == 64 && FEATURE_UNTIL_EMPTY == 128);

/* In any format */
FROZEN(IS_AT(Header, producers_replaced, 7264) && IS_AT(Header, noted_returned, 7376) && WANT_IGNORE == 4096);
FROZEN(IS_AT(Header, reservations, 7256) && IS_AT(Ticket, children, 144));
FROZEN(IS_AT(Header, canary, 7368) && IS_AT(Header, marks, 104) && MARK_READ == 1 && MARK_END_TOLD == 2 &&
       FEATURE_MARKS == 8 && BYTE_IN_RUN == 6 && WANT_LEASE == 256 && BEGAN_CLOSED == 512);
FROZEN(IS_AT(Extension, heaped, 968) && IS_AT(Extension, unused_parts, 976));
FROZEN(IS_AT(Header, peers_died, 7312) && IS_AT(Header, noted_at, 7320) && IS_AT(Header, noted_in, 7328) &&
       IS_AT(Header, noted_out, 7336) && IS_AT(Header, read_at, 7344) && IS_AT(Header, moved_at, 7352) &&
       IS_AT(Peer, is_active, 30));
FROZEN(IS_AT(Header, peer_left_at, 7304) && RECORD_HIDDEN == 8 && WANT_REPLACE == 1024);
FROZEN(IS_AT(Ticket, looked_at, 128) && IS_AT(Ticket, clock, 136) && OUTCOME_LENT == 8 && WANT_ANY == 16 &&
       WANT_PATIENT == 32 && LENDING_BYTE(1) == 0x4000000000000001);

_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "atomics must work across processes");
