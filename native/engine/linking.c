/* In a large group most peers have no lane until a plan needs one. */
#include "engine/engine.h"

static bool lacks_lane(const Engine *engine, const Step *step)
{
    return (step->action == SEND || step->action == RECEIVE) && step->peer != engine->rank &&
           !engine->lanes[step->peer];
}

static bool adopt_lanes(Engine *engine, PyObject *lanes)
{
    Py_ssize_t position = 0;
    PyObject *key, *lane;
    while (PyDict_Check(lanes) && PyDict_Next(lanes, &position, &key, &lane)) {
        long rank = PyLong_CheckExact(key) ? PyLong_AsLong(key) : -1;
        if (rank < 0 || rank >= engine->size || rank == engine->rank || engine->lanes[rank] ||
            !Py_IS_TYPE(lane, &LaneType))
            return PyErr_Format(PyExc_TypeError, "a new lane must lead to a peer that has none"), false;
        PyList_SetItem(engine->lane_objects, rank, Py_NewRef(lane));
        engine->lanes[rank] = (Lane *)lane;
        engine->lanes[rank]->users++; /* as `release_gil` has done for the others */
        engine->unlinked--;
    }
    return true;
}

static bool ask_for_lanes(Engine *engine, const Step *steps, const Step *end)
{
    PyObject *peers = PySet_New(NULL), *lanes = NULL;
    for (const Step *step = steps; peers && step < end; step++)
        if (lacks_lane(engine, step)) {
            PyObject *peer = PyLong_FromLong(step->peer);
            if (!peer || PySet_Add(peers, peer) < 0)
                Py_CLEAR(peers);
            Py_XDECREF(peer);
        }
    if (peers)
        lanes = PyObject_CallFunction(engine->on_unlinked, "OdON", engine->call->signature, engine->began / 1e9,
                                      engine->timeout, peers);
    bool adopted = lanes && adopt_lanes(engine, lanes);
    Py_XDECREF(lanes);
    return adopted;
}

/* The ranks have agreed on the call by now, so each of those peers is asking for the same link. */
bool link_peers(Engine *engine, const Plan *plan)
{
    const Step *step = plan->steps, *end = step + plan->count;
    while (step < end && !lacks_lane(engine, step))
        step++;
    if (step == end)
        return true;
    release_gil(engine);
    PyEval_RestoreThread(engine->thread);
    bool answered = ask_for_lanes(engine, step, end);
    engine->thread = PyEval_SaveThread();
    for (; answered && step < end; step++)
        if (lacks_lane(engine, step))
            return fail(engine, "a plan needs a peer to which there is no lane");
    return answered;
}
