/* Reads a call's plans, and checks all that can be checked before there are arrays. */
#include "engine/call.h"

#define OUTLINE_WORDS (sizeof(Outline) / sizeof(int64_t))
#define STEP_WORDS 5
#define PLACE_WORDS (sizeof(Place) / sizeof(int64_t))
#define LONGEST_SPAN (INT64_C(1) << 56)
#define MOST_RANKS (1 << DEEPEST_TREE)

static bool is_tree(const Place *leaves, int count)
{
    int depths[DEEPEST_TREE + 1], top = 0;
    for (int leaf = 0; leaf < count; leaf++) {
        int64_t depth = leaves[leaf].depth;
        if (depth < 1 || depth > DEEPEST_TREE || (top && (depths[top - 1] > depth || depths[0] == 0)))
            return false;
        for (; top && depths[top - 1] == depth; depth--)
            top--;
        depths[top++] = depth;
    }
    return top == 1 && depths[0] == 0;
}

static bool is_place(const Place *place, int ranks, bool may_be_remote)
{
    bool remote = place->owner != HERE;
    return place->space >= 0 && place->space < SPACE_COUNT && place->index >= 0 && place->index < MOST_RANKS &&
           place->offset >= 0 && place->offset < LONGEST_SPAN &&
           (!remote || (may_be_remote && place->owner >= 0 && place->owner < ranks && place->space <= OUTPUT));
}

static bool is_step(const Step *step, const Arithmetic *arithmetic, bool direct)
{
    bool local_only = step->action != COPY && step->action != REDUCE;
    for (int i = 0; i < step->target_count + step->source_count; i++) {
        const Place *place = step->targets + i;
        if (!is_place(place, arithmetic->ranks, direct && !local_only) ||
            (i < step->target_count && (place->space == INPUT || place->space == ATTACHED)))
            return false;
    }
    bool has_peer = step->peer >= 0 && step->peer < arithmetic->ranks;
    switch (step->action) {
    case SEND:
        return has_peer && step->target_count == 0 && step->source_count == 1;
    case RECEIVE:
        return has_peer && step->target_count == 1 && step->source_count == 0;
    case COPY:
        return step->target_count == 1 && step->source_count == 1 &&
               (step->targets->owner == HERE || step->sources->owner == HERE);
    case REDUCE:
        for (int i = 0; i < step->target_count; i++)
            if (step->targets[i].partial != step->targets->partial)
                return false;
        return step->target_count && arithmetic_exists(arithmetic->dtype, arithmetic->reduction) &&
               is_tree(step->sources, step->source_count);
    case FILL:
        return step->target_count == 1 && step->source_count == 0 && step->peer >= 0 && step->peer <= UINT8_MAX;
    case CONFIRM:
        return direct && has_peer;
    default:
        return step->action == AWAIT;
    }
}

static bool read_steps(Plan *plan, const int64_t *word, const int64_t *end, const Arithmetic *arithmetic, bool direct,
                       int *latest)
{
    int round_start = 0;
    for (; end - word >= STEP_WORDS; plan->count++) {
        int64_t action = word[0], peer = word[1], length = word[2], targets = word[3], sources = word[4];
        word += STEP_WORDS;
        if (action < 0 || action >= ACTION_COUNT || peer < HERE || peer >= MOST_RANKS || length < 0 ||
            length >= LONGEST_SPAN || targets < 0 || targets > MOST_RANKS || sources < 0 || sources > MOST_RANKS ||
            (targets + sources) * (int64_t)PLACE_WORDS > end - word)
            return false;
        Step *step = &plan->steps[plan->count];
        *step = (Step){action, peer, length, targets, sources, (const Place *)word, (const Place *)word + targets, -1};
        word += (targets + sources) * PLACE_WORDS;
        if (!is_step(step, arithmetic, direct))
            return false;
        int width = targets + sources;
        if (action == SEND || action == RECEIVE) {
            int *before = &latest[2 * peer + (action == SEND)];
            step->follows = *before > round_start ? *before - 1 - round_start : -1;
            *before = plan->count + 1;
            width = plan->count + 1 - round_start;
        } else if (action != AWAIT && round_start != plan->count)
            return false;
        else
            round_start = plan->count + 1;
        if (width > plan->widest)
            plan->widest = width;
    }
    return word == end && round_start == plan->count;
}

static bool between_rounds(const Plan *plan, int64_t position)
{
    return position >= 0 && position <= plan->count && (!position || plan->steps[position - 1].action > RECEIVE);
}

/* These run before any record has come, so they may only fill windows. */
static bool are_early_steps(const Plan *plan, int64_t count)
{
    for (const Step *step = plan->steps; step < plan->steps + count; step++)
        if (step->action != COPY || step->targets->space != OWN_WINDOW || step->sources->space != INPUT ||
            step->sources->owner != HERE)
            return false;
    return true;
}

static bool read_outline(Plan *plan, const Outline *outline)
{
    plan->outline = *outline;
    if (!between_rounds(plan, outline->steps_to_skip) || outline->early_steps < 0 ||
        outline->early_steps > outline->steps_to_skip || !are_early_steps(plan, outline->early_steps) ||
        (outline->repeats && outline->loop_start < outline->steps_to_skip))
        return false;
    return outline->scratch_bytes >= 0 && outline->scratch_bytes < LONGEST_SPAN && outline->repeats >= 0 &&
           outline->stride >= 0 && outline->repeats <= (outline->stride ? LONGEST_SPAN / outline->stride : 0) &&
           outline->loop_start <= outline->loop_stop && between_rounds(plan, outline->loop_start) &&
           between_rounds(plan, outline->loop_stop);
}

static int read_plan(Plan *plan, PyObject *words, const Arithmetic *arithmetic, bool direct)
{
    size_t count = PyBytes_GET_SIZE(words) / sizeof(int64_t);
    const int64_t *first = (const int64_t *)PyBytes_AS_STRING(words);
    plan->words = Py_NewRef(words);
    plan->steps = PyMem_Calloc(count / STEP_WORDS + 1, sizeof(Step));
    int *latest = PyMem_Calloc(2 * arithmetic->ranks, sizeof(int));
    if (!plan->steps || !latest)
        PyErr_NoMemory();
    else if (count < OUTLINE_WORDS ||
             !read_steps(plan, first + OUTLINE_WORDS, first + count, arithmetic, direct, latest))
        PyErr_Format(PyExc_ValueError, "step %d of the plan is malformed", plan->count);
    else if (!read_outline(plan, (const Outline *)first))
        PyErr_Format(PyExc_ValueError, "the outline of the plan is malformed");
    PyMem_Free(latest);
    return PyErr_Occurred() ? -1 : 0;
}

static PyObject *call_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    PyObject *signature, *streamed, *direct;
    Arithmetic arithmetic;
    int attaches, always_direct;
    if (!PyArg_ParseTuple(args, "SpSSpiii", &signature, &attaches, &streamed, &direct, &always_direct,
                          &arithmetic.dtype, &arithmetic.reduction, &arithmetic.ranks))
        return NULL;
    if (arithmetic.ranks < 1 || arithmetic.ranks > MOST_RANKS)
        return PyErr_Format(PyExc_ValueError, "a group has 1 to %d ranks", MOST_RANKS);
    if (attaches && PyBytes_GET_SIZE(direct))
        return PyErr_Format(PyExc_ValueError, "a call that attaches its inputs has no direct plan");
    Call *call = (Call *)type->tp_alloc(type, 0);
    if (!call)
        return NULL;
    call->signature = Py_NewRef(signature);
    call->attaches = attaches;
    call->always_direct = always_direct;
    call->arithmetic = arithmetic;
    if (read_plan(&call->streamed, streamed, &arithmetic, false) < 0 ||
        (PyBytes_GET_SIZE(direct) && read_plan(&call->direct, direct, &arithmetic, true) < 0))
        Py_CLEAR(call);
    return (PyObject *)call;
}

static void call_dealloc(Call *call)
{
    Py_XDECREF(call->signature);
    Py_XDECREF(call->streamed.words);
    Py_XDECREF(call->direct.words);
    PyMem_Free(call->streamed.steps);
    PyMem_Free(call->direct.steps);
    Py_TYPE(call)->tp_free(call);
}

PyTypeObject CallType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "eagermesh.native.extension.PreparedCall",
    .tp_basicsize = sizeof(Call),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = call_new,
    .tp_dealloc = (destructor)call_dealloc,
};
