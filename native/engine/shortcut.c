/* Repeats a call that Python has already checked and planned for arguments of the same form.
 * The opening still compares it with every peer's. */
#include "engine/engine.h"
#include "engine/locating.h"

#define PROBES 4

/* The dtype and shape of an array, or of each array in a list. */
typedef struct {
    PyArray_Descr *dtype; /* NULL for None */
    int ndim;
    npy_intp *shape;
    bool listed; /* one array for each rank */
} Form;

struct Remembered {
    PyObject *kind, *variant, *name;
    Call *call;
    PyObject *tally;
    Form argument, result;
    bool locates; /* then both forms are those of the values alone */
    npy_intp shapes[];
};

static bool is_atom(PyObject *key) { return key == Py_None || PyUnicode_CheckExact(key) || PyLong_CheckExact(key); }

static bool is_key(PyObject *key)
{
    return is_atom(key) || (PyTuple_CheckExact(key) && PyTuple_GET_SIZE(key) == 2 &&
                            is_atom(PyTuple_GET_ITEM(key, 0)) && is_atom(PyTuple_GET_ITEM(key, 1)));
}

static bool same_key(PyObject *a, PyObject *b) { return a == b || PyObject_RichCompareBool(a, b, Py_EQ) == 1; }

static bool read_form(const Engine *engine, PyObject *value, Form *form)
{
    *form = (Form){.listed = PyList_CheckExact(value)};
    if (value == Py_None)
        return true;
    if (form->listed && PyList_GET_SIZE(value) != engine->size)
        return false;
    PyObject **items = form->listed ? PySequence_Fast_ITEMS(value) : &value;
    PyArrayObject *first = (PyArrayObject *)items[0];
    if (!is_packed(items[0]))
        return false;
    *form = (Form){PyArray_DESCR(first), PyArray_NDIM(first), PyArray_DIMS(first), form->listed};
    for (int i = 1; form->listed && i < engine->size; i++)
        if (!is_packed(items[i]) ||
            !has_form((PyArrayObject *)items[i], form->dtype->type_num, form->ndim, form->shape))
            return false;
    return true;
}

static int type_of(const Form *form) { return form->dtype ? form->dtype->type_num : -1; }

static bool same_form(const Form *a, const Form *b)
{
    if (type_of(a) != type_of(b) || a->ndim != b->ndim || a->listed != b->listed)
        return false;
    for (int axis = 0; axis < a->ndim; axis++)
        if (a->shape[axis] != b->shape[axis])
            return false;
    return true;
}

/* The matching entry, or else the one to replace. */
static Remembered **find(Engine *engine, PyObject *kind, PyObject *variant, PyObject *name, const Form *form,
                         bool *found)
{
    uint64_t hash = (uintptr_t)kind + PyObject_Hash(variant) + (name == Py_None ? 0 : PyObject_Hash(name));
    for (int axis = -1; axis < form->ndim; axis++)
        hash = (hash + (axis < 0 ? type_of(form) : form->shape[axis])) * UINT64_C(0x9e3779b97f4a7c15);
    Remembered **entry = NULL;
    for (int probe = 0; probe < PROBES; probe++) {
        entry = &engine->remembered[((hash >> 40) + probe) % REMEMBERED_CALLS];
        *found = *entry && (*entry)->kind == kind && same_form(&(*entry)->argument, form) &&
                 same_key((*entry)->variant, variant) && same_key((*entry)->name, name);
        if (*found || !*entry)
            return entry;
    }
    return &engine->remembered[((hash >> 40) + engine->number % PROBES) % REMEMBERED_CALLS];
}

static void forget(Remembered **place)
{
    Remembered *entry = *place;
    if (!entry)
        return;
    *place = NULL;
    Py_DECREF(entry->kind);
    Py_DECREF(entry->variant);
    Py_DECREF(entry->name);
    Py_DECREF(entry->call);
    Py_XDECREF(entry->tally);
    Py_XDECREF(entry->argument.dtype);
    Py_XDECREF(entry->result.dtype);
    PyMem_Free(entry);
}

void forget_all(Engine *engine)
{
    for (int i = 0; i < REMEMBERED_CALLS; i++)
        forget(&engine->remembered[i]);
}

static Form keep_form(Form form, npy_intp *shape)
{
    Py_XINCREF(form.dtype);
    for (int axis = 0; axis < form.ndim; axis++)
        shape[axis] = form.shape[axis];
    form.shape = shape;
    return form;
}

/* remember(kind, variant, argument, name, call, result) */
PyObject *engine_remember(Engine *engine, PyObject *args)
{
    PyObject *kind, *variant, *argument, *name, *result;
    Call *call;
    Form given, made;
    if (!PyArg_ParseTuple(args, "OOOOO!O", &kind, &variant, &argument, &name, &CallType, &call, &result))
        return NULL;
    if (engine->failed || call->arithmetic.ranks != engine->size || !is_key(variant) || !is_key(name) ||
        !read_form(engine, argument, &given) || !read_form(engine, result, &made))
        Py_RETURN_NONE;
    Remembered *entry = PyMem_Malloc(sizeof *entry + (given.ndim + made.ndim) * sizeof(npy_intp));
    if (!entry)
        return PyErr_NoMemory();
    *entry = (Remembered){Py_NewRef(kind), Py_NewRef(variant), Py_NewRef(name), (Call *)Py_NewRef(call)};
    entry->locates = is_locating(variant);
    entry->tally = Py_XNewRef(engine->tally);
    entry->argument = keep_form(given, entry->shapes);
    entry->result = keep_form(made, entry->shapes + given.ndim);
    bool found;
    Remembered **place = find(engine, kind, variant, name, &given, &found);
    forget(place);
    *place = entry;
    Py_RETURN_NONE;
}

static void set_spans(Engine *engine, int space, const Form *form, PyObject *value)
{
    PyObject **items = form->listed ? PySequence_Fast_ITEMS(value) : &value;
    engine->array_counts[space] = form->listed ? engine->size : form->dtype != NULL;
    for (int i = 0; i < engine->array_counts[space]; i++)
        engine->arrays[space][i] = (Span){PyArray_DATA((PyArrayObject *)items[i]), size_of((PyArrayObject *)items[i])};
}

static bool fits(PyObject *out, const Remembered *entry, PyObject *argument)
{
    const Form *form = &entry->result;
    if (!form->dtype || form->listed || entry->argument.listed ||
        !can_hold(out, form->dtype->type_num, form->ndim, form->shape))
        return false;
    if (out == argument || argument == Py_None)
        return true;
    PyArrayObject *a = (PyArrayObject *)out, *b = (PyArrayObject *)argument;
    return PyArray_BYTES(a) + size_of(a) <= PyArray_BYTES(b) || PyArray_BYTES(b) + size_of(b) <= PyArray_BYTES(a);
}

static PyObject *make_result(const Engine *engine, const Form *form)
{
    if (!form->listed)
        return form->dtype ? new_result(form->dtype, form->ndim, form->shape) : Py_NewRef(Py_None);
    PyObject *list = PyList_New(engine->size);
    for (int i = 0; list && i < engine->size; i++) {
        PyObject *array = new_result(form->dtype, form->ndim, form->shape);
        if (array)
            PyList_SET_ITEM(list, i, array);
        else
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *ask_python(Engine *engine, PyObject *const *args, PyObject *records)
{
    PyObject *all[ARGUMENT_COUNT + 1];
    memcpy(all, args, ARGUMENT_COUNT * sizeof *all);
    all[ARGUMENT_COUNT] = records;
    return PyObject_Vectorcall(engine->on_miss, all, ARGUMENT_COUNT + 1, NULL);
}

/* on_failure gets the exception, and raises it or a better one. */
static PyObject *report_failure(Engine *engine)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    PyObject *answer = PyObject_CallOneArg(engine->on_failure, error);
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    return answer;
}

static inline PyObject *repeat(Engine *engine, const Remembered *entry, PyObject *const *args, PyObject *argument,
                        PyObject *result)
{
    set_spans(engine, INPUT, &entry->argument, argument);
    set_spans(engine, OUTPUT, &entry->result, result);
    if (engine->tally != entry->tally)
        Py_XSETREF(engine->tally, Py_XNewRef(entry->tally));
    if (engine->tally)
        add_alone(&counts_of(engine->tally)[CALLS], 1);
    Outcome outcome = perform(engine, entry->call, args[TIMEOUT], false);
    if (outcome == DONE && !engine->overlapped) {
        engine->finished = engine->number;
        return result;
    }
    Py_DECREF(result);
    if (outcome == DONE)
        PyErr_SetString(PyExc_ConnectionAbortedError, "another thread's call overlapped this one");
    PyObject *records = outcome == DISAGREED ? list_records(engine) : NULL;
    if (!records)
        return report_failure(engine);
    result = ask_python(engine, args, records);
    Py_DECREF(records);
    return result;
}

/* A call that a future's callback makes does not pair by order, and Python must route it. */
static bool is_in_callback(const Engine *engine)
{
    if (!engine->callback || !PyDict_CheckExact(engine->callback) || !PyDict_GET_SIZE(engine->callback))
        return false;
    PyObject *thread = PyLong_FromUnsignedLong(PyThread_get_thread_ident());
    int found = thread ? PyDict_Contains(engine->callback, thread) : -1;
    Py_XDECREF(thread);
    if (found < 0)
        PyErr_Clear(); /* Python looks again */
    return found != 0;
}

static inline void begin_call(Engine *engine, PyObject *name)
{
    engine->busy = true;
    engine->busy_thread = PyThread_get_thread_ident();
    engine->busy_name = name;
}

static inline void end_call(Engine *engine)
{
    engine->busy = false;
    engine->busy_name = NULL;
}

/* minloc or maxloc, whose values and locations are reduced in place as one array of pairs. */
static PyObject *locate_again(Engine *engine, PyObject *const *args)
{
    Located located;
    if (args[OUT] != Py_None || !read_located(args[ARGUMENT], engine->rank, &located))
        return ask_python(engine, args, Py_None);
    Form form;
    bool found = false;
    Remembered *entry = NULL;
    if (read_form(engine, (PyObject *)located.values, &form))
        entry = *find(engine, args[KIND], args[VARIANT], args[NAME], &form, &found);
    PyObject *pairs = found && !entry->result.listed ? paired(&located) : NULL, *result;
    if (pairs) {
        bool receives = entry->result.dtype;
        begin_call(engine, args[NAME]);
        result = repeat(engine, entry, args, pairs, Py_NewRef(pairs));
        end_call(engine);
        if (result == pairs)
            Py_SETREF(result, receives ? unpaired(&located, pairs) : Py_NewRef(Py_None));
        Py_DECREF(pairs);
    } else {
        PyErr_Clear(); /* Python tells the peers, if it cannot allocate either */
        result = ask_python(engine, args, Py_None);
    }
    Py_DECREF(located.values);
    return result;
}

/* call(kind, variant, argument, out, name, timeout): anything unfamiliar goes to on_miss. */
PyObject *engine_call(Engine *engine, PyObject *const *args, Py_ssize_t count)
{
    if (!takes_arguments("call", count, ARGUMENT_COUNT))
        return NULL;
    Form form;
    bool found = false;
    Remembered *entry = NULL;
    PyObject *argument = args[ARGUMENT], *out = args[OUT];
    if (engine->claims || engine->busy || engine->running || engine->failed || !is_key(args[VARIANT]) ||
        !is_key(args[NAME]) || !is_plain_timeout(args[TIMEOUT]) || is_in_callback(engine))
        return ask_python(engine, args, Py_None);
    if (read_form(engine, argument, &form))
        entry = *find(engine, args[KIND], args[VARIANT], args[NAME], &form, &found);
    if (!found || entry->locates)
        return is_locating(args[VARIANT]) ? locate_again(engine, args) : ask_python(engine, args, Py_None);
    if (!entry->result.dtype) /* a rank that gets no result ignores its out */
        out = Py_None;
    if (out != Py_None && !fits(out, entry, argument))
        return ask_python(engine, args, Py_None);

    /* A copy of a list keeps its arrays alive, whatever another thread does. No collection may run other code here. */
    int collects = form.listed || entry->result.listed ? PyGC_Disable() : 0;
    argument = form.listed ? PyList_GetSlice(argument, 0, engine->size) : Py_NewRef(argument);
    PyObject *result = !argument ? NULL : out == Py_None ? make_result(engine, &entry->result) : Py_NewRef(out);
    if (collects)
        PyGC_Enable();
    if (result) {
        begin_call(engine, args[NAME]);
        result = repeat(engine, entry, args, argument, result);
        end_call(engine);
    } else {
        PyErr_Clear(); /* Python tells the peers, if it cannot allocate either */
        result = ask_python(engine, args, Py_None);
    }
    Py_XDECREF(argument);
    return result;
}
