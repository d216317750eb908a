/* A prepared collective: its signature and its plans.
 * collectives/algorithms/plan.py defines the words and the encoding. */
#pragma once
#include "engine/reduce.h"

typedef struct {
    int64_t space, index, offset, owner, partial, depth;
} Place;

typedef struct {
    int action, peer;
    size_t length; /* elements for REDUCE, and bytes otherwise */
    int target_count, source_count;
    const Place *targets, *sources;
    int follows; /* the transfer before this one in its round, on the same lane and in the same direction, or -1 */
} Step;

typedef struct {
    int64_t scratch_bytes, loop_start, loop_stop, repeats, stride, early_steps, steps_to_skip, trades_windows;
} Outline;

typedef struct {
    PyObject *words; /* the bytes that the places lie in */
    Step *steps;
    int count;
    int widest; /* the most transfers in a round, or places in a step */
    Outline outline;
} Plan;

typedef struct {
    PyObject_HEAD
    PyObject *signature;
    bool attaches; /* the inputs travel with the header */
    bool always_direct; /* or else only if every array is shared */
    Plan streamed, direct; /* the second has no words unless ranks may reach into each other's arrays */
    Arithmetic arithmetic;
} Call;

extern PyTypeObject CallType;
