/* memcpy uses `rep movsb` from a few KiB up, which AMD processors run at a fifth of its speed when the two addresses
 * are a few bytes apart within their pages. A large NumPy array and a page-aligned buffer always are. */
#include "common.h"

typedef char Vector __attribute__((vector_size(32), aligned(1), may_alias));

VECTORISED static void copy_vectors(Vector *to, const Vector *from, size_t lines)
{
    for (; lines--; to += 2, from += 2) {
        Vector low = from[0], high = from[1];
        __asm__("" ::: "memory"); /* or the compiler turns the loop back into memcpy */
        to[0] = low;
        to[1] = high;
    }
}

void copy_long(char *to, const char *from, size_t size)
{
    if ((uintptr_t)to - (uintptr_t)from < size || (uintptr_t)from - (uintptr_t)to < size) {
        memmove(to, from, size);
        return;
    }
    size_t lead = -(uintptr_t)to % 64, lines = (size - lead) / 64;
    memcpy(to, from, 64);
    copy_vectors((Vector *)(to + lead), (const Vector *)(from + lead), lines);
    memcpy(to + size - 64, from + size - 64, 64);
}

VECTORISED static void pass_vectors(Vector *to, Vector *middle, const Vector *from, size_t count)
{
    for (; count--; to++, middle++, from++) {
        Vector leaving = *middle, coming = *from;
        __asm__("" ::: "memory");
        *to = leaving;
        *middle = coming;
    }
}

void copy_through(char *to, char *middle, const char *from, size_t size)
{
    size_t whole = size / sizeof(Vector) * sizeof(Vector);
    pass_vectors((Vector *)to, (Vector *)middle, (const Vector *)from, size / sizeof(Vector));
    memmove(to + whole, middle + whole, size - whole);
    memmove(middle + whole, from + whole, size - whole);
}
