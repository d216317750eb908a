/* eagermesh.native.extension. native/extension.pyi lists what Python sees. */
#define IMPORTS_NUMPY
#include "engine/engine.h"
#include "lane/relay.h"
#include "remote/remote.h"

PyArray_Descr *dtypes[DTYPE_COUNT];

static int load_dtypes(void)
{
    PyObject *module = PyImport_ImportModule("eagermesh.core.dtypes");
    PyObject *table = module ? PyObject_GetAttrString(module, "DTYPES") : NULL;
    int status = table ? 0 : -1;
    for (int code = 0; status == 0 && code < DTYPE_COUNT; code++)
        if (!(dtypes[code] = (PyArray_Descr *)PySequence_GetItem(table, code)))
            status = -1;
    Py_XDECREF(table);
    Py_XDECREF(module);
    return status;
}

static PyMethodDef functions[] = {
    {"await_readable", await_readable, METH_VARARGS},
    {"can_reach", can_reach, METH_VARARGS},
    {"describe", describe_arrays, METH_VARARGS},
    {"allocate", allocate_arrays, METH_VARARGS},
    {"pack", pack_arrays, METH_VARARGS},
    {"unpack", unpack_arrays, METH_VARARGS},
    {"empty", pool_empty, METH_VARARGS},
    {"new_budget", budget_new, METH_O},
    {"adopt_budget", budget_adopt, METH_O},
    {"budget_used", budget_used, METH_O},
    {"take_refusal", budget_take_refusal, METH_NOARGS},
    {"adopt_pool", pool_adopt, METH_NOARGS},
    {"release_pool", pool_release, METH_NOARGS},
    {"trim_pool", pool_trim, METH_NOARGS},
    {"memory_file", memory_file, METH_VARARGS},
    {"map_shared", map_shared, METH_VARARGS},
    {"free_shared", free_shared, METH_VARARGS},
    {"flush_outboxes", flush_outboxes, METH_NOARGS},
    {"call_if_free", (PyCFunction)(void *)call_if_free, METH_FASTCALL},
    {"take_answer", (PyCFunction)(void *)take_answer, METH_FASTCALL},
    {"set_up_sites", (PyCFunction)(void *)set_up_sites, METH_VARARGS | METH_KEYWORDS},
    {"forget_sites", forget_sites, METH_NOARGS},
    {"dispatch", (PyCFunction)(void *)dispatch, METH_FASTCALL | METH_KEYWORDS},
    {NULL},
};

static PyTypeObject *types[] = {
    &LaneType, &RelayType, &SessionType, &CallType, &EngineType, &CollectiveMethodType,
    &OutboxType, &ClaimType, &RunnerType, &OperatorType, NULL,
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "eagermesh.native.extension", NULL, -1, functions};

PyMODINIT_FUNC PyInit_extension(void)
{
    import_array();
    if (load_dtypes() < 0 || pool_init() < 0 || arena_init() < 0)
        return NULL;
    PyObject *module = PyModule_Create(&definition);
    for (PyTypeObject **type = types; module && *type; type++)
        if (PyModule_AddType(module, *type) < 0)
            Py_CLEAR(module);
    if (module && (PyModule_AddIntConstant(module, "SITE_COUNT", SITE_COUNT) < 0 ||
                   PyModule_AddIntConstant(module, "RING_HEAD_BYTES", RING_HEAD_BYTES) < 0))
        Py_CLEAR(module);
    return module;
}
