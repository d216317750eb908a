/* What every file of the native module includes first. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL eagermesh_array_api
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include <fcntl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

/* These are fixed by the kernel. Alpine has no <linux/futex.h> by default, and conda's C library predates seals. */
#define FUTEX_WAIT 0
#define FUTEX_WAKE 1
#ifndef F_GET_SEALS
#define F_ADD_SEALS 1033
#define F_GET_SEALS 1034
#define F_SEAL_SHRINK 2
#endif

#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

#include "codes.h"

#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)

extern PyArray_Descr *dtypes[DTYPE_COUNT];

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }

static inline size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

/* The clock of time.monotonic(), in nanoseconds. */
static inline int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* An exact ndarray whose bytes are its values in order, and not pointers to them. */
static inline bool is_packed(PyObject *object)
{
    PyArrayObject *array = (PyArrayObject *)object;
    return PyArray_CheckExact(object) && PyArray_ISCARRAY_RO(array) && !PyDataType_REFCHK(PyArray_DESCR(array));
}

/* The code of an array's dtype, or -1. */
static inline int code_of(PyArrayObject *array)
{
    int code = DTYPE_COUNT - 1;
    while (code >= 0 && dtypes[code]->type_num != PyArray_TYPE(array))
        code--;
    return code;
}

static inline size_t size_of(PyArrayObject *array)
{
    size_t size = PyArray_ITEMSIZE(array);
    for (int axis = 0; axis < PyArray_NDIM(array); axis++)
        size *= PyArray_DIM(array, axis);
    return size;
}

static inline bool has_form(PyArrayObject *array, int type, int ndim, const npy_intp *shape)
{
    if (PyArray_TYPE(array) != type || PyArray_NDIM(array) != ndim)
        return false;
    for (int axis = 0; axis < ndim; axis++)
        if (PyArray_DIM(array, axis) != shape[axis])
            return false;
    return true;
}

/* Whether a result of this form can be written straight into the object. */
static inline bool can_hold(PyObject *object, int type, int ndim, const npy_intp *shape)
{
    PyArrayObject *array = (PyArrayObject *)object;
    return is_packed(object) && PyArray_ISWRITEABLE(array) && has_form(array, type, ndim, shape);
}

/* A tally is an array of two counts, which core/telemetry/metrics.py reads. */
static inline bool is_tally(PyObject *object)
{
    bool fits = can_hold(object, dtypes[INT64]->type_num, 1, &(npy_intp){2});
    if (!fits)
        PyErr_SetString(PyExc_ValueError, "a tally is a writable array of two int64 counts");
    return fits;
}

static inline _Atomic uint64_t *counts_of(PyObject *tally) { return PyArray_DATA((PyArrayObject *)tally); }

/* For a count that only one thread writes at a time, which needs no locked instruction. */
static inline void add_alone(_Atomic uint64_t *count, uint64_t more)
{
    atomic_store_explicit(count, atomic_load_explicit(count, memory_order_relaxed) + more, memory_order_relaxed);
}

static inline bool is_plain_timeout(PyObject *timeout)
{
    int overflow;
    return timeout == Py_None || (PyFloat_CheckExact(timeout) && PyFloat_AS_DOUBLE(timeout) >= 0) ||
           (PyLong_CheckExact(timeout) && PyLong_AsLongAndOverflow(timeout, &overflow) >= 0);
}

static inline bool takes_arguments(const char *function, Py_ssize_t given, Py_ssize_t wanted)
{
    if (given != wanted)
        PyErr_Format(PyExc_TypeError, "%s takes %zd arguments, not %zd", function, wanted, given);
    return given == wanted;
}

/* copy.c. The two spans may overlap. */
void copy_long(char *to, const char *from, size_t size);
/* Moves the middle span to the first, and the last to the middle. These lie apart. */
void copy_through(char *to, char *middle, const char *from, size_t size);

static inline void copy(char *to, const char *from, size_t size)
{
    if (size < 1024)
        memmove(to, from, size);
    else
        copy_long(to, from, size);
}

/* arena.c */
typedef struct {
    unsigned long long device, inode;
} FileIdentity;

int arena_init(void);
int64_t offset_in_arena(FileIdentity arena, const char *start, size_t size); /* -1 unless all of it lies there */
PyObject *memory_file(PyObject *module, PyObject *args);
PyObject *map_shared(PyObject *module, PyObject *args);
PyObject *free_shared(PyObject *module, PyObject *args);

/* fusion.c */
PyObject *describe_arrays(PyObject *module, PyObject *args);
PyObject *allocate_arrays(PyObject *module, PyObject *args);
PyObject *pack_arrays(PyObject *module, PyObject *args);
PyObject *unpack_arrays(PyObject *module, PyObject *args);

/* pool.c */
extern _Thread_local bool on_budget; /* then this thread's arrays stay out of the pool */
PyObject *budget_new(PyObject *module, PyObject *bytes);
PyObject *budget_adopt(PyObject *module, PyObject *policy);
PyObject *budget_used(PyObject *module, PyObject *policy);
PyObject *budget_take_refusal(PyObject *module, PyObject *unused);

int pool_init(void);
PyObject *new_result(PyArray_Descr *dtype, int ndim, const npy_intp *shape);
PyObject *pool_empty(PyObject *module, PyObject *args);
PyObject *pool_adopt(PyObject *module, PyObject *unused);
PyObject *pool_release(PyObject *module, PyObject *unused);
PyObject *pool_trim(PyObject *module, PyObject *unused);
