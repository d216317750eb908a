/* The opening: every rank learns every other's record, and so all see the same agreement or disagreement.
 * In a large group the records travel merged, as bundles. */
#include "engine/engine.h"

static Exposure expose(const Engine *engine, Span array)
{
    return (Exposure){(uintptr_t)array.start, array.size, offset_in_arena(engine->arena, array.start, array.size)};
}

static bool write_own_record(Engine *engine)
{
    const Call *call = engine->call;
    const int *counts = engine->array_counts;
    size_t signature_size = PyBytes_GET_SIZE(call->signature), padded = round_up(signature_size, 16);
    size_t size = sizeof(Header) + padded;
    if (call->direct.words)
        size += 2 * sizeof(uint32_t) + (counts[INPUT] + counts[OUTPUT]) * sizeof(Exposure);
    for (int i = 0; call->attaches && i < counts[INPUT]; i++)
        size += engine->arrays[INPUT][i].size;
    if (size > LONGEST_RECORD)
        return fail(engine, "this call's header is too long");
    if (!reserve(engine, &engine->records[engine->rank], size))
        return false;

    Header *header = header_of(engine, engine->rank);
    *header = (Header){size, signature_size, engine->number, engine->group};
    char *next = (char *)(header + 1);
    if (padded)
        memset(next + padded - 16, 0, 16);
    memcpy(next, PyBytes_AS_STRING(call->signature), signature_size);
    next += padded;
    for (int i = 0; call->attaches && i < counts[INPUT]; next += engine->arrays[INPUT][i++].size)
        copy(next, engine->arrays[INPUT][i].start, engine->arrays[INPUT][i].size);
    if (call->direct.words) {
        Exposure *exposure = mempcpy(next, (uint32_t[]){counts[INPUT], counts[OUTPUT]}, 2 * sizeof(uint32_t));
        for (int space = INPUT; space <= OUTPUT; space++)
            for (int i = 0; i < counts[space]; i++)
                *exposure++ = expose(engine, engine->arrays[space][i]);
    }
    return true;
}

static size_t send_records(Engine *engine, Leg *leg)
{
    size_t total = 0;
    for (int i = 0; i < leg->count; i++) {
        Header *header = header_of(engine, leg->ranks[i]);
        engine->parts[i] = (struct iovec){header, header->size};
        total += header->size;
    }
    size_t moved = lane_write(engine->lanes[leg->peer], engine->parts, leg->count, leg->done);
    if ((leg->done += moved) == total)
        leg->finished = leg->count;
    return moved;
}

static bool accept_header(Engine *engine, Buffer *record)
{
    Header *header = (Header *)record->start;
    if (header->group != engine->group || header->number != (uint32_t)engine->number)
        return fail(engine, "a peer sent the header of another group or call");
    if (header->size > (engine->statements ? LONGEST_BUNDLE : LONGEST_RECORD) ||
        header->size < sizeof *header + round_up(header->signature_size, 16))
        return fail(engine, "a peer sent a header with impossible sizes");
    return reserve(engine, record, header->size);
}

static size_t receive_records(Engine *engine, Leg *leg)
{
    size_t total = 0;
    while (leg->finished < leg->count) {
        Buffer *record = &engine->records[leg->ranks[leg->finished]];
        size_t wanted = leg->done < sizeof(Header) ? sizeof(Header) : ((Header *)record->start)->size;
        size_t moved = lane_read(engine->lanes[leg->peer], record->start + leg->done, wanted - leg->done);
        total += moved;
        if ((leg->done += moved) < wanted || (wanted == sizeof(Header) && !accept_header(engine, record)))
            break;
        if (leg->done == ((Header *)record->start)->size) {
            leg->finished++;
            leg->done = 0;
        }
    }
    return total;
}

static bool run_round(Engine *engine, Leg *first, Leg *end)
{
    Stall stall = {0};
    for (Leg *leg = first; leg < end; leg++)
        leg->finished = leg->done = 0;
    for (;;) {
        size_t moved = 0;
        int need_count = 0;
        for (Leg *leg = first; leg < end; leg++) {
            if (leg->finished < leg->count)
                moved += (leg->sends ? send_records : receive_records)(engine, leg);
            if (leg->finished < leg->count)
                engine->needs[need_count++] =
                    (Need){engine->lanes[leg->peer], leg->peer, leg->sends ? POLLOUT : POLLIN};
        }
        if (engine->fault)
            return false;
        for (Leg *leg = first; moved && leg < end; leg++)
            (leg->sends ? lane_signal_written : lane_signal_read)(engine->lanes[leg->peer]);
        if (!need_count)
            return true;
        if (moved)
            stall = (Stall){0};
        else if (!wait_for(engine, &stall, need_count))
            return false;
    }
}

/* A leg's one record is the sender's own, which grows into the bundle of all. */
static Outcome swap_bundles(Engine *engine)
{
    if (!bundle_own_record(engine))
        return FAILED;
    for (Leg *first = engine->legs, *leg = first; leg < engine->legs + engine->leg_count; leg++)
        if (leg->ends_round) {
            if (!run_round(engine, first, leg + 1) || (!leg->sends && !merge_bundle(engine, leg->peer)))
                return FAILED;
            first = leg + 1;
        }
    return unpack_bundle(engine);
}

Outcome open_call(Engine *engine)
{
    if (!write_own_record(engine))
        return FAILED;
    if (engine->statements)
        return swap_bundles(engine);
    if (!run_early_steps(engine))
        return FAILED;
    for (Leg *first = engine->legs, *leg = first; leg < engine->legs + engine->leg_count; leg++)
        if (leg->ends_round) {
            if (!run_round(engine, first, leg + 1))
                return FAILED;
            first = leg + 1;
        }
    const Header *own = header_of(engine, engine->rank);
    for (int rank = 0; rank < engine->size; rank++) {
        const Header *header = header_of(engine, rank);
        if (header != own &&
            (header->signature_size != own->signature_size || memcmp(header + 1, own + 1, own->signature_size)))
            return DISAGREED;
    }
    return DONE;
}

/* `known` tracks whose records this rank holds, so that a leg can neither send nor leave out one that it lacks. */
static int read_leg(Engine *engine, Leg *leg, PyObject *description, int *known, int round)
{
    PyObject *ranks;
    int sends, ends_round;
    if (!PyTuple_Check(description))
        return PyErr_Format(PyExc_TypeError, "a leg of the opening is a tuple"), -1;
    if (!PyArg_ParseTuple(description, "piO!p", &sends, &leg->peer, &PyTuple_Type, &ranks, &ends_round))
        return -1;
    leg->sends = sends;
    leg->ends_round = ends_round;
    leg->count = least(PyTuple_GET_SIZE(ranks), engine->size);
    bool begins_bundles = leg == engine->legs && !leg->count;
    if (!(leg->ranks = PyMem_Calloc(leg->count + 1, sizeof(int))) ||
        (begins_bundles && !(engine->statements = PyMem_Calloc(engine->size, sizeof(Statement)))))
        return PyErr_NoMemory(), -1;
    bool sound = leg->peer >= 0 && leg->peer < engine->size && engine->lanes[leg->peer];
    if (sound && engine->statements) { /* a round receives at most one bundle, in its last leg */
        sound = !leg->count && (sends || ends_round);
        leg->ranks[0] = sends ? engine->rank : leg->peer;
        leg->count = 1;
    }
    for (int i = 0; sound && !engine->statements && i < leg->count; i++) {
        long rank = leg->ranks[i] = PyLong_AsLong(PyTuple_GET_ITEM(ranks, i));
        sound = rank >= 0 && rank < engine->size && (sends ? known[rank] && known[rank] <= round : !known[rank]);
        if (sound && !sends)
            known[rank] = round + 1;
    }
    for (int i = 0; sound && i < leg->count; i++)
        if (!reserve(engine, &engine->records[leg->ranks[i]], sizeof(Header)))
            return PyErr_NoMemory(), -1;
    return sound ? 0 : (PyErr_Format(PyExc_ValueError, "a leg of the opening is malformed"), -1);
}

int read_legs(Engine *engine, PyObject *legs)
{
    Py_ssize_t count = PyTuple_GET_SIZE(legs);
    int *known = PyMem_Calloc(engine->size, sizeof(int)), round = 1, status = 0;
    if (!known || !(engine->legs = PyMem_Calloc(count + 1, sizeof(Leg)))) {
        PyMem_Free(known);
        return PyErr_NoMemory(), -1;
    }
    known[engine->rank] = round;
    while (status == 0 && engine->leg_count < count) {
        Leg *leg = &engine->legs[engine->leg_count];
        status = read_leg(engine, leg, PyTuple_GET_ITEM(legs, engine->leg_count++), known, round);
        round += leg->ends_round;
    }
    for (int rank = 0; status == 0 && rank < engine->size; rank++)
        if ((!engine->statements && (!known[rank] || known[rank] > round)) || count > 2 * engine->size)
            status = (PyErr_Format(PyExc_ValueError, "the opening does not bring rank %d's record", rank), -1);
    PyMem_Free(known);
    return status;
}
