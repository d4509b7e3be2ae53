/* One ring of `ebpf/probes/rings.h` and its reader in `ebpf/src/rings/reader.rs`, on a processor that may
 * reorder any two accesses that no barrier separates.
 *
 * Each side makes two pairs of accesses whose order matters. Defining the name of a pair's barrier lets its
 * accesses take effect in either order, and the checker must then find a reader that sees a wrong word.
 */
#define CAPACITY 4
#define LARGEST 2
#define TOTAL 10

/* A record never wraps, but runs on into the spare room. Each word holds its position plus one. */
byte data[CAPACITY + LARGEST], sizes[CAPACITY], head, tail;

inline fill() {
    sizes[own_head % CAPACITY] = size;
    for (index : 0 .. size - 1) { data[own_head % CAPACITY + index] = own_head + index + 1 }
}

active proctype probe() {
    byte own_head, size, index;
    do
    :: own_head >= TOTAL -> break
    :: else ->
        select (size : 1 .. LARGEST);
        if
        :: own_head + size - tail <= CAPACITY -> fill(); head = own_head + size
#ifdef NO_HEAD_RELEASE
        :: own_head + size - tail <= CAPACITY -> head = own_head + size; fill()
#endif
#ifdef NO_TAIL_ACQUIRE
        :: fill(); own_head + size - tail <= CAPACITY; head = own_head + size
#endif
        fi;
        own_head = own_head + size
    od
}

inline copy() {
    size = sizes[own_tail % CAPACITY];
    for (index : 0 .. LARGEST - 1) { words[index] = data[own_tail % CAPACITY + index] }
}

active proctype reader() {
    byte own_tail, size, index, words[LARGEST];
    do
    :: own_tail >= TOTAL -> break
    :: else ->
        if
        :: head > own_tail -> copy()
#ifdef NO_HEAD_ACQUIRE
        :: copy(); head > own_tail
#endif
#ifdef NO_TAIL_RELEASE
        :: head > own_tail -> tail = own_tail + sizes[own_tail % CAPACITY]; copy()
#endif
        fi;
        assert(size > 0);
        for (index : 0 .. size - 1) { assert(words[index] == own_tail + index + 1) }
        own_tail = own_tail + size;
        /* The reader gives room back in pieces, and at the end of each backlog. */
        if
        :: tail = own_tail
        :: head > own_tail
        fi
    od
}
