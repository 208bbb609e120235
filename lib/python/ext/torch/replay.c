/* Launches the CUDA graph of a graphed training step, with the copies into and out of it. */
#include "python/ext/common/wait.h"

#include <sched.h>
#include <stdatomic.h>

/*
 * PyTorch releases the GIL very often, even to free a tensor. If another thread is asleep waiting
 * for the GIL, each release wakes it, which costs as much as launching a small step. To avoid that,
 * threads that come back from a launch take turns at running Python, and each waits for its turn
 * before it asks for the GIL. A turn ends at the thread's next launch, or expires after this long
 * if the thread has gone on to other work.
 */
#define TURN_SECONDS 1e-3
/*
 * If this many of a thread's turns expire in a row, the thread has long work that others could
 * overlap with. It then stops claiming turns, until it is quick again.
 */
enum { MAX_OVERRUNS = 16 };

/*
 * The time at which the current turn expires. Relaxed accesses suffice, because turns affect only
 * speed, and the GIL protects all data.
 */
static _Atomic double turn_ends;
static _Thread_local struct {
    double began;      /* When this thread's latest turn began. */
    unsigned overruns; /* How many of its turns have expired in a row. */
} own_turn;

static bool swap_turn(double expected, double ends)
{
    return atomic_compare_exchange_strong_explicit(&turn_ends, &expected, ends,
                                                   memory_order_relaxed, memory_order_relaxed);
}

static void end_turn(void)
{
    swap_turn(own_turn.began + TURN_SECONDS, 0);
    own_turn.overruns = seconds_now() - own_turn.began < TURN_SECONDS ? 0 : own_turn.overruns + 1;
}

static void take_turn(void)
{
    bool claims = own_turn.overruns < MAX_OVERRUNS;
    for (;; sched_yield()) {
        double ends = atomic_load_explicit(&turn_ends, memory_order_relaxed);
        own_turn.began = seconds_now();
        if (own_turn.began >= ends && (!claims || swap_turn(ends, own_turn.began + TURN_SECONDS)))
            return;
    }
}

/* The list has three numbers for each span: its destination, its source and its size. */
static bool read_spans(PyObject *numbers, struct tenshm_span *out)
{
    for (Py_ssize_t i = 0; i + 2 < PyList_Size(numbers); i += 3)
        *out++ = (struct tenshm_span){PyLong_AsVoidPtr(PyList_GetItem(numbers, i)),
                                      PyLong_AsVoidPtr(PyList_GetItem(numbers, i + 1)),
                                      PyLong_AsSize_t(PyList_GetItem(numbers, i + 2))};
    return !PyErr_Occurred();
}

/* replay(device, inputs, exec, outputs, stream) calls tenshm_graph_replay(). */
static PyObject *replay(PyObject *Py_UNUSED(module), PyObject *args)
{
    int device;
    PyObject *inputs, *outputs;
    void *exec, *stream;
    if (!PyArg_ParseTuple(args, "iO!O&O!O&", &device, &PyList_Type, &inputs, convert_pointer, &exec,
                          &PyList_Type, &outputs, convert_pointer, &stream))
        return NULL;
    size_t before = PyList_Size(inputs) / 3, after = PyList_Size(outputs) / 3;
    TSM_AUTO_FREE struct tenshm_span *spans = calloc(before + after + 1, sizeof(*spans));
    if (!spans)
        return PyErr_NoMemory();
    if (!read_spans(inputs, spans) || !read_spans(outputs, spans + before))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    end_turn();
    int code = tenshm_graph_replay(device, spans, before, exec, spans + before, after, stream);
    take_turn();
    PyEval_RestoreThread(thread);
    return none_or_raise(code);
}

bool replay_init(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"replay", replay, METH_VARARGS},
        {NULL},
    };
    return PyModule_AddFunctions(module, functions) == 0;
}
