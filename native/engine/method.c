/* CollectiveMethod(method, kind, default_variant, active_trace) stands in for a method of collectives/interface.py:
 *
 *     def method(self, x, variant=default_variant, *, out=None, name=None, timeout=None)
 *
 * It passes the arguments to `self.issue` as the method would, and saves the Python frame, which is a good part of a
 * small call. The method itself still gets a call that is being traced or is spelled in any other way.
 *
 * To `inspect`, `mock`, `pickle` and `weakref` it passes for the method, whose attributes it shows as its own. */
#include "engine/engine.h"

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *method, *kind, *default_variant, *active_trace;
    PyObject *attributes; /* where `functools.update_wrapper` puts the method's name and docstring */
    PyObject *weak_references;
} CollectiveMethod;

/* Interned, as are the keywords in compiled code, so comparing addresses is enough. */
static PyObject *issue_name, *keywords[ARGUMENT_COUNT];

static bool intern_names(void)
{
    return (keywords[OUT] = PyUnicode_InternFromString("out")) &&
           (keywords[NAME] = PyUnicode_InternFromString("name")) &&
           (keywords[TIMEOUT] = PyUnicode_InternFromString("timeout")) &&
           (issue_name = PyUnicode_InternFromString("issue"));
}

static bool place_keywords(PyObject **request, PyObject *names, PyObject *const *values)
{
    for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names); i++) {
        int place = OUT;
        while (place < ARGUMENT_COUNT && keywords[place] != PyTuple_GET_ITEM(names, i))
            place++;
        if (place == ARGUMENT_COUNT)
            return false;
        request[place] = values[i];
    }
    return true;
}

static PyObject *method_call(PyObject *object, PyObject *const *args, size_t flags, PyObject *names)
{
    CollectiveMethod *self = (CollectiveMethod *)object;
    Py_ssize_t count = PyVectorcall_NARGS(flags);
    PyObject *trace, *request[ARGUMENT_COUNT] = {[OUT] = Py_None, [NAME] = Py_None, [TIMEOUT] = Py_None};
    if (PyContextVar_Get(self->active_trace, Py_None, &trace) < 0)
        return NULL;
    bool is_traced = trace != Py_None;
    Py_DECREF(trace);
    if (is_traced || count < 2 || count > 3 || !place_keywords(request, names, args + count))
        return PyObject_Vectorcall(self->method, args, flags, names);
    request[KIND] = self->kind;
    request[VARIANT] = count == 3 ? args[2] : self->default_variant;
    request[ARGUMENT] = args[1];
    PyObject *issue = PyObject_GetAttr(args[0], issue_name);
    PyObject *result = issue ? PyObject_Vectorcall(issue, request, ARGUMENT_COUNT, NULL) : NULL;
    Py_XDECREF(issue);
    return result;
}

static PyObject *method_get(PyObject *self, PyObject *group, PyObject *type)
{
    return group && group != Py_None ? PyMethod_New(self, group) : Py_NewRef(self);
}

static PyObject *method_new(PyTypeObject *type, PyObject *args, PyObject *options)
{
    PyObject *method, *kind, *default_variant, *active_trace;
    if (!PyArg_ParseTuple(args, "OOOO!", &method, &kind, &default_variant, &PyContextVar_Type, &active_trace) ||
        !(issue_name || intern_names()))
        return NULL;
    CollectiveMethod *self = (CollectiveMethod *)type->tp_alloc(type, 0);
    if (self) {
        self->call = method_call;
        self->method = Py_NewRef(method);
        self->kind = Py_NewRef(kind);
        self->default_variant = Py_NewRef(default_variant);
        self->active_trace = Py_NewRef(active_trace);
    }
    return (PyObject *)self;
}

static void method_dealloc(CollectiveMethod *self)
{
    if (self->weak_references)
        PyObject_ClearWeakRefs((PyObject *)self);
    Py_DECREF(self->method);
    Py_DECREF(self->kind);
    Py_DECREF(self->default_variant);
    Py_DECREF(self->active_trace);
    Py_XDECREF(self->attributes);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *method_getattr(PyObject *self, PyObject *name)
{
    PyObject *value = PyObject_GenericGetAttr(self, name);
    if (value || !PyErr_ExceptionMatches(PyExc_AttributeError))
        return value;
    PyErr_Clear();
    return PyObject_GetAttr(((CollectiveMethod *)self)->method, name);
}

static PyObject *method_repr(CollectiveMethod *self) { return PyObject_Repr(self->method); }

static PyObject *method_class(PyObject *self, void *unused) { return PyObject_Type(((CollectiveMethod *)self)->method); }

/* A name tells `pickle` to refer to the object, and `copy` to keep it, as they do with any function. */
static PyObject *method_reduce(PyObject *self, PyObject *unused) { return PyObject_GetAttrString(self, "__qualname__"); }

static PyGetSetDef properties[] = {{"__dict__", PyObject_GenericGetDict}, {"__class__", method_class}, {NULL}};
static PyMethodDef methods[] = {{"__reduce__", method_reduce, METH_NOARGS}, {NULL}};

PyTypeObject CollectiveMethodType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "eagermesh.native.extension.CollectiveMethod",
    .tp_basicsize = sizeof(CollectiveMethod),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_vectorcall_offset = offsetof(CollectiveMethod, call),
    .tp_dictoffset = offsetof(CollectiveMethod, attributes),
    .tp_weaklistoffset = offsetof(CollectiveMethod, weak_references),
    .tp_getattro = method_getattr,
    .tp_repr = (reprfunc)method_repr,
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = method_get,
    .tp_new = method_new,
    .tp_dealloc = (destructor)method_dealloc,
    .tp_getset = properties,
    .tp_methods = methods,
};
