/* The engine's life, and what a running call does about the GIL, long waits and failure. */
#include "engine/engine.h"

#define LONGEST_WORK_WITH_GIL ((size_t)128 << 10)
#define FIRST_TICK (10 * MILLISECOND)
#define TICK_AFTER_HANG_UP (2 * MILLISECOND) /* the monitor is about to say why */

static const char OUT_OF_MEMORY[] = "no memory is left for a collective's buffers";

bool fail(Engine *engine, const char *fault)
{
    engine->fault = fault;
    return false;
}

bool reserve(Engine *engine, Buffer *buffer, size_t size)
{
    if (size <= buffer->capacity)
        return true;
    size = round_up(size, 4096);
    char *start = aligned_alloc(4096, size);
    if (!start)
        return fail(engine, OUT_OF_MEMORY);
    if (buffer->start)
        memcpy(start, buffer->start, sizeof(Header)); /* a record grows after its header has come */
    free(buffer->start);
    *buffer = (Buffer){start, size};
    return true;
}

void release_gil(Engine *engine)
{
    if (engine->thread)
        return;
    for (int rank = 0; rank < engine->size; rank++)
        if (engine->lanes[rank])
            engine->lanes[rank]->users++;
    engine->caller = PyThread_get_thread_ident();
    engine->began = now();
    engine->next_tick = engine->began + FIRST_TICK;
    engine->thread = PyEval_SaveThread();
}

static void retake_gil(Engine *engine)
{
    if (!engine->thread)
        return;
    PyEval_RestoreThread(engine->thread);
    engine->thread = NULL;
    engine->caller = 0;
    for (int rank = 0; rank < engine->size; rank++)
        if (engine->lanes[rank])
            lane_unpin(engine->lanes[rank]);
}

/* Lets Python run its signal handlers and decide whether the call may go on. */
static bool tick(Engine *engine, int need_count)
{
    PyEval_RestoreThread(engine->thread);
    PyObject *awaited = PyErr_CheckSignals() < 0 ? NULL : PyTuple_New(need_count), *answer = NULL;
    for (int i = 0; awaited && i < need_count; i++) {
        PyObject *rank = PyLong_FromLong(engine->needs[i].rank);
        if (rank)
            PyTuple_SET_ITEM(awaited, i, rank);
        else
            Py_CLEAR(awaited);
    }
    if (awaited)
        answer = PyObject_CallFunction(engine->on_wait, "OdON", engine->call->signature, engine->began / 1e9,
                                       engine->timeout, awaited);
    Py_XDECREF(answer);
    engine->thread = PyEval_SaveThread();
    /* Word of a loss usually comes early in a wait, so a young wait looks more often. */
    int64_t time = now();
    engine->next_tick = time + (need_count ? least(FIRST_TICK + (time - engine->began) / 8, TICK) : TICK);
    return answer != NULL;
}

bool keep_going(Engine *engine) { return !engine->thread || now() < engine->next_tick || tick(engine, 0); }

static void count_wait(Engine *engine, Stall *stall, int64_t until)
{
    int64_t from = stall->counted ? stall->counted : stall->since;
    if (engine->tally && until > from) {
        atomic_fetch_add_explicit(&counts_of(engine->tally)[NANOSECONDS_WAITED], until - from, memory_order_relaxed);
        stall->counted = until;
    }
}

bool wait_for(Engine *engine, Stall *stall, int need_count)
{
    unsigned yields = stall->yields;
    bool lingers = linger(stall, engine->needs, need_count);
    if (stall_length(stall) >= LONGEST_WAIT_WITH_GIL)
        release_gil(engine);
    for (int i = 0; !lingers && i < need_count; i++)
        if (engine->needs[i].lane->ended && engine->next_tick > stall->latest + TICK_AFTER_HANG_UP)
            engine->next_tick = stall->latest + TICK_AFTER_HANG_UP;
    bool interrupted =
        !lingers && sleep_on(engine->needs, need_count, engine->sockets, -1, engine->next_tick - stall->latest);
    /* A stall may end with one long yield or sleep. Spinning gets no further look at the clock. */
    count_wait(engine, stall, lingers && stall->yields == yields ? stall->latest : now());
    return !engine->thread || (!interrupted && stall->latest < engine->next_tick) || tick(engine, need_count);
}

/* The peer's memory is out of reach. Python learns why from its notices, and raises. */
bool lose(Engine *engine, int rank)
{
    release_gil(engine);
    engine->needs[0] = (Need){engine->lanes[rank], rank, POLLIN};
    while (tick(engine, 1))
        usleep(FIRST_TICK / MICROSECOND);
    return false;
}

/* If this gives true, no peer can write to the call's arrays any more. One that reads them will know not to trust what
 * it read. */
static bool withdraw(Engine *engine)
{
    bool is_safe = true;
    release_gil(engine);
    for (int rank = 0; rank < engine->size; rank++)
        if (engine->lanes[rank] && engine->lanes[rank]->in)
            close_gate(engine->lanes[rank]);
    for (int i = 0; engine->call->direct.words && i < engine->array_counts[OUTPUT]; i++) {
        Span output = engine->arrays[OUTPUT][i];
        if (output.size && offset_in_arena(engine->arena, output.start, output.size) >= 0)
            is_safe &= make_private(output.start, output.size);
    }
    return is_safe;
}

static void free_buffers(Engine *engine)
{
    for (int rank = 0; engine->records && rank < engine->size; rank++)
        free(engine->records[rank].start);
    PyMem_Free(engine->records);
    free(engine->spare.start);
    free(engine->scratch.start);
    free(engine->staging.start);
    free(engine->workspace.start);
    engine->records = NULL;
    engine->spare = engine->scratch = engine->staging = engine->workspace = (Buffer){0};
}

Outcome perform(Engine *engine, Call *call, PyObject *timeout, bool continues)
{
    size_t work = 0;
    for (int space = INPUT; space <= OUTPUT; space++)
        for (int i = 0; i < engine->array_counts[space]; i++)
            work += engine->arrays[space][i].size;
    engine->number += !continues;
    engine->finished = engine->number - 1;
    engine->call = (Call *)Py_NewRef(call);
    engine->timeout = timeout;
    engine->running = true;
    if (work > LONGEST_WORK_WITH_GIL)
        release_gil(engine);
    Outcome outcome = open_call(engine);
    if (outcome == DONE && !run_plan(engine))
        outcome = FAILED;
    bool is_safe = outcome != FAILED || withdraw(engine);
    retake_gil(engine);
    engine->running = false;
    Py_CLEAR(engine->call);
    if (outcome == FAILED) {
        engine->failed = true;
        free_buffers(engine);
        if (!is_safe)
            PyErr_SetString(PyExc_MemoryError, "a collective failed, and there was no memory left to keep other ranks "
                                               "from writing to its result; do not use that array again");
        else if (!PyErr_Occurred())
            PyErr_SetString(engine->fault == OUT_OF_MEMORY ? PyExc_MemoryError : PyExc_ConnectionAbortedError,
                            engine->fault);
    }
    return outcome;
}

PyObject *list_records(Engine *engine)
{
    int collects = PyGC_Disable(); /* a finalizer could stop the engine, which frees the records */
    PyObject *records = PyList_New(engine->size);
    for (int rank = 0; records && rank < engine->size; rank++) {
        Span signature = signature_of(engine, rank), attachment = attachment_of(engine, rank);
        PyObject *record = Py_BuildValue("y#y#", signature.start, (Py_ssize_t)signature.size, attachment.start,
                                         (Py_ssize_t)attachment.size);
        if (record)
            PyList_SET_ITEM(records, rank, record);
        else
            Py_CLEAR(records);
    }
    if (collects)
        PyGC_Enable();
    return records;
}

static bool take_spans(PyObject *arrays, Span *spans, bool writes)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(arrays); i++) {
        PyArrayObject *array = (PyArrayObject *)PyTuple_GET_ITEM(arrays, i);
        if (!is_packed((PyObject *)array) || (writes && !PyArray_ISWRITEABLE(array))) {
            PyErr_SetString(PyExc_ValueError, "an engine takes packed arrays, and writable ones for results");
            return false;
        }
        spans[i] = (Span){PyArray_DATA(array), size_of(array)};
    }
    return true;
}

/* run(call, inputs, outputs, continues): returns None when done, or every rank's record if they disagree. */
static PyObject *engine_run(Engine *engine, PyObject *args)
{
    Call *call;
    PyObject *inputs, *outputs;
    int continues;
    if (!PyArg_ParseTuple(args, "O!O!O!p", &CallType, &call, &PyTuple_Type, &inputs, &PyTuple_Type, &outputs,
                          &continues))
        return NULL;
    if (engine->running || engine->failed)
        return PyErr_Format(PyExc_ConnectionAbortedError, "the engine is in use or has stopped");
    if (call->arithmetic.ranks != engine->size || PyTuple_GET_SIZE(inputs) > engine->size ||
        PyTuple_GET_SIZE(outputs) > engine->size)
        return PyErr_Format(PyExc_ValueError, "the call does not fit a group of %d", engine->size);
    if (!take_spans(inputs, engine->arrays[INPUT], false) || !take_spans(outputs, engine->arrays[OUTPUT], true))
        return NULL;
    engine->array_counts[INPUT] = PyTuple_GET_SIZE(inputs);
    engine->array_counts[OUTPUT] = PyTuple_GET_SIZE(outputs);
    Outcome outcome = perform(engine, call, Py_None, continues);
    return outcome == FAILED ? NULL : outcome == DONE ? Py_NewRef(Py_None) : list_records(engine);
}

/* count_into(tally): where the next call's waits go, and the calls and waits of its repeats. */
static PyObject *engine_count_into(Engine *engine, PyObject *tally)
{
    if (engine->running)
        return PyErr_Format(PyExc_ConnectionAbortedError, "the engine is in use");
    if (!is_tally(tally))
        return NULL;
    Py_XSETREF(engine->tally, Py_NewRef(tally));
    Py_RETURN_NONE;
}

static PyObject *engine_stop(Engine *engine, PyObject *unused)
{
    engine->failed = true;
    if (!engine->running) {
        free_buffers(engine);
        forget_all(engine);
    }
    Py_RETURN_NONE;
}

static int allocate_tables(Engine *engine)
{
    int size = engine->size;
    bool allocated = (engine->lanes = PyMem_Calloc(size, sizeof(Lane *))) &&
                     (engine->records = PyMem_Calloc(size, sizeof(Buffer))) &&
                     (engine->needs = PyMem_Calloc(2 * size, sizeof(Need))) &&
                     (engine->sockets = PyMem_Calloc(2 * size + 1, sizeof(struct pollfd))) &&
                     (engine->parts = PyMem_Calloc(size, sizeof(struct iovec))) &&
                     (engine->arrays[INPUT] = PyMem_Calloc(size, sizeof(Span))) &&
                     (engine->arrays[OUTPUT] = PyMem_Calloc(size, sizeof(Span)));
    if (!allocated)
        return PyErr_NoMemory(), -1;
    for (int rank = 0; rank < size; rank++) {
        PyObject *lane = PyList_GET_ITEM(engine->lane_objects, rank);
        if (rank == engine->rank)
            continue;
        if (Py_IS_TYPE(lane, &LaneType))
            engine->lanes[rank] = (Lane *)lane;
        else if (lane == Py_None && engine->on_unlinked != Py_None)
            engine->unlinked++;
        else
            return PyErr_Format(PyExc_TypeError, "rank %d has no lane", rank), -1;
    }
    return 0;
}

static PyObject *engine_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    int rank;
    unsigned int group;
    FileIdentity arena;
    PyObject *lanes, *legs, *on_wait, *on_miss, *on_failure, *on_unlinked = Py_None;
    if (!PyArg_ParseTuple(args, "iIO!O!(KK)OOO|O", &rank, &group, &PyTuple_Type, &lanes, &PyTuple_Type, &legs,
                          &arena.device, &arena.inode, &on_wait, &on_miss, &on_failure, &on_unlinked))
        return NULL;
    if (rank < 0 || rank >= PyTuple_GET_SIZE(lanes))
        return PyErr_Format(PyExc_ValueError, "rank %d is not in the group", rank);
    Engine *engine = (Engine *)type->tp_alloc(type, 0);
    if (!engine)
        return NULL;
    engine->rank = rank;
    engine->size = PyTuple_GET_SIZE(lanes);
    engine->group = group;
    engine->arena = arena;
    engine->lane_objects = PySequence_List(lanes);
    engine->on_wait = Py_NewRef(on_wait);
    engine->on_miss = Py_NewRef(on_miss);
    engine->on_failure = Py_NewRef(on_failure);
    engine->on_unlinked = Py_NewRef(on_unlinked);
    if (!engine->lane_objects || allocate_tables(engine) < 0 || read_legs(engine, legs) < 0)
        Py_CLEAR(engine);
    return (PyObject *)engine;
}

/* The callbacks are bound methods, whose owner breaks the cycle, so there is no tp_clear. */
static int engine_traverse(Engine *engine, visitproc visit, void *arg)
{
    Py_VISIT(engine->on_wait);
    Py_VISIT(engine->on_miss);
    Py_VISIT(engine->on_failure);
    Py_VISIT(engine->on_unlinked);
    return 0;
}

static void engine_dealloc(Engine *engine)
{
    PyObject_GC_UnTrack(engine);
    free_buffers(engine);
    forget_all(engine);
    for (int leg = 0; leg < engine->leg_count; leg++)
        PyMem_Free(engine->legs[leg].ranks);
    void *tables[] = {engine->legs,  engine->lanes,         engine->needs,         engine->sockets,
                      engine->parts, engine->arrays[INPUT], engine->arrays[OUTPUT], engine->statements};
    for (size_t table = 0; table < sizeof tables / sizeof *tables; table++)
        PyMem_Free(tables[table]);
    Py_XDECREF(engine->lane_objects);
    Py_XDECREF(engine->tally);
    Py_XDECREF(engine->callback);
    Py_XDECREF(engine->on_wait);
    Py_XDECREF(engine->on_miss);
    Py_XDECREF(engine->on_failure);
    Py_XDECREF(engine->on_unlinked);
    Py_TYPE(engine)->tp_free(engine);
}

static PyMethodDef methods[] = {
    {"call", (PyCFunction)(void *)engine_call, METH_FASTCALL},
    {"run", (PyCFunction)engine_run, METH_VARARGS},
    {"remember", (PyCFunction)engine_remember, METH_VARARGS},
    {"count_into", (PyCFunction)engine_count_into, METH_O},
    {"stop", (PyCFunction)engine_stop, METH_NOARGS},
    {NULL},
};

static PyMemberDef members[] = {
    {"number", T_ULONGLONG, offsetof(Engine, number), READONLY},
    {"finished", T_ULONGLONG, offsetof(Engine, finished)},
    {"caller", T_ULONG, offsetof(Engine, caller), READONLY},
    {"claims", T_INT, offsetof(Engine, claims)},
    {"busy", T_BOOL, offsetof(Engine, busy), READONLY},
    {"busy_thread", T_ULONG, offsetof(Engine, busy_thread), READONLY},
    {"busy_name", T_OBJECT, offsetof(Engine, busy_name), READONLY},
    {"overlapped", T_BOOL, offsetof(Engine, overlapped)},
    {"callback", T_OBJECT, offsetof(Engine, callback)},
    {NULL},
};

PyTypeObject EngineType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "eagermesh.native.extension.Engine",
    .tp_basicsize = sizeof(Engine),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = engine_new,
    .tp_traverse = (traverseproc)engine_traverse,
    .tp_dealloc = (destructor)engine_dealloc,
    .tp_methods = methods,
    .tp_members = members,
};
