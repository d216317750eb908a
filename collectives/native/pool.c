/* Memory for results. Fresh pages cost more than the collective that fills them, so a few large blocks are kept.
 * NumPy calls these hooks with the GIL held, and each array owns its block like any other. */
#include "common.h"

#define SMALLEST_KEPT ((size_t)128 << 10)
#define MOST_BYTES_KEPT ((size_t)1 << 30)
#define MOST_BLOCKS_KEPT 16

typedef struct {
    void *start;
    size_t size;
} Block;

static Block kept[MOST_BLOCKS_KEPT]; /* oldest first */
static size_t kept_count, kept_bytes;
static bool keeping;
static PyDataMemAllocator *standard;
static PyObject *handler;

static Block take(size_t position)
{
    Block block = kept[position];
    memmove(kept + position, kept + position + 1, (--kept_count - position) * sizeof *kept);
    kept_bytes -= block.size;
    return block;
}

static void drop_oldest(void)
{
    Block block = take(0);
    standard->free(standard->ctx, block.start, block.size);
}

static void *allocate(void *context, size_t size)
{
    keeping |= size >= SMALLEST_KEPT;
    for (size_t position = kept_count; position--;)
        if (kept[position].size == size)
            return take(position).start;
    return standard->malloc(standard->ctx, size);
}

static void *allocate_zeroed(void *context, size_t count, size_t size)
{
    return standard->calloc(standard->ctx, count, size);
}

static void *resize(void *context, void *start, size_t size) { return standard->realloc(standard->ctx, start, size); }

static void give_back(void *context, void *start, size_t size)
{
    if (!keeping || size < SMALLEST_KEPT || size > MOST_BYTES_KEPT) {
        standard->free(standard->ctx, start, size);
        return;
    }
    while (kept_count == MOST_BLOCKS_KEPT || kept_bytes + size > MOST_BYTES_KEPT)
        drop_oldest();
    kept[kept_count++] = (Block){start, size};
    kept_bytes += size;
}

int pool_init(void)
{
    static PyDataMem_Handler hooks = {"eagermesh", 1, {NULL, allocate, allocate_zeroed, resize, give_back}};
    PyDataMem_Handler *numpys = PyCapsule_GetPointer(PyDataMem_DefaultHandler, "mem_handler");
    if (!numpys)
        return -1;
    standard = &numpys->allocator;
    handler = PyCapsule_New(&hooks, "mem_handler", NULL);
    return handler ? 0 : -1;
}

PyObject *new_result(PyArray_Descr *dtype, int ndim, const npy_intp *shape)
{
    size_t size = PyDataType_ELSIZE(dtype);
    for (int axis = 0; axis < ndim; axis++)
        size *= shape[axis];
    PyObject *previous = NULL;
    if (size >= SMALLEST_KEPT && !on_budget && !(previous = PyDataMem_SetHandler(handler)))
        return NULL;
    Py_INCREF(dtype);
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, shape, NULL, NULL, 0, NULL);
    if (previous) {
        PyObject *type, *error, *traceback;
        PyErr_Fetch(&type, &error, &traceback);
        Py_XDECREF(PyDataMem_SetHandler(previous));
        Py_DECREF(previous);
        PyErr_Restore(type, error, traceback);
    }
    return array;
}

PyObject *pool_empty(PyObject *module, PyObject *args)
{
    PyArray_Dims shape = {NULL, 0};
    PyArray_Descr *dtype;
    PyObject *array = NULL;
    if (PyArg_ParseTuple(args, "O&O!", PyArray_IntpConverter, &shape, &PyArrayDescr_Type, &dtype))
        array = new_result(dtype, shape.len, shape.ptr);
    PyDimMem_FREE(shape.ptr);
    return array;
}

/* From now on, every array that this thread makes draws on the pool. */
PyObject *pool_adopt(PyObject *module, PyObject *unused)
{
    PyObject *previous = PyDataMem_SetHandler(handler);
    Py_XDECREF(previous);
    return previous ? Py_NewRef(Py_None) : NULL;
}

PyObject *pool_release(PyObject *module, PyObject *unused)
{
    keeping = false;
    while (kept_count)
        drop_oldest();
    Py_RETURN_NONE;
}
