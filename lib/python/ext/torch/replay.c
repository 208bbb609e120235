/* The part of a graphed training step that runs at every replay. */
#include "python/ext/common/wait.h"

#include <sched.h>
#include <stdatomic.h>

/*
 * PyTorch gives up the GIL even to free a tensor, and each time that wakes a sleeping thread it
 * costs as much as a small step's launch. So threads that come back from a launch take turns at
 * Python, and wait for theirs away from the GIL. A turn ends at the thread's next launch, or runs
 * out if it has gone on to other things.
 */
#define TURN_SECONDS 1e-3
/* A thread whose turns run out so often in a row has work that can overlap, and claims no more. */
enum { MAX_OVERRUNS = 16 };

/* When the turn that is under way runs out. Relaxed: it only advises, and the GIL does the rest. */
static _Atomic double turn_ends;
static _Thread_local struct {
    double began;
    unsigned overruns; /* In a row. */
} own;

static bool swap_turn(double expected, double ends)
{
    return atomic_compare_exchange_strong_explicit(&turn_ends, &expected, ends,
                                                   memory_order_relaxed, memory_order_relaxed);
}

static void end_turn(void)
{
    swap_turn(own.began + TURN_SECONDS, 0);
    own.overruns = seconds_now() - own.began < TURN_SECONDS ? 0 : own.overruns + 1;
}

static void take_turn(void)
{
    bool claims = own.overruns < MAX_OVERRUNS;
    for (;; sched_yield()) {
        double ends = atomic_load_explicit(&turn_ends, memory_order_relaxed);
        own.began = seconds_now();
        if (own.began >= ends && (!claims || swap_turn(ends, own.began + TURN_SECONDS)))
            return;
    }
}

/* Spans from a list of numbers: where to, where from and how much, for each. */
static bool read_spans(PyObject *numbers, struct tenshm_span *out)
{
    for (Py_ssize_t i = 0; i + 2 < PyList_Size(numbers); i += 3)
        *out++ = (struct tenshm_span){PyLong_AsVoidPtr(PyList_GetItem(numbers, i)),
                                      PyLong_AsVoidPtr(PyList_GetItem(numbers, i + 1)),
                                      PyLong_AsSize_t(PyList_GetItem(numbers, i + 2))};
    return !PyErr_Occurred();
}

/* replay(device, inputs, exec, outputs, stream) */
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

/* ---- Checking that nothing has changed ----------------------------------------------------- */

enum reading { LENGTH, ENTRY, ATTRIBUTE, CALL };

/* That len(subject), subject.get(key), getattr(subject, key) or key(subject) is still `value`. */
struct check {
    enum reading reading;
    PyObject *subject, *key, *value; /* Borrowed from the tuple that the list was made from. */
    Py_ssize_t length;
};

struct checklist {
    Py_ssize_t count;
    struct check checks[];
};

static const char checklist_name[] = "tenshm.checklist";

static void free_checklist(PyObject *capsule)
{
    PyMem_Free(PyCapsule_GetPointer(capsule, checklist_name));
}

/* Compile a tuple of (reading, subject, key, value), which must outlive the result. */
static PyObject *checklist(PyObject *Py_UNUSED(module), PyObject *tuple)
{
    Py_ssize_t count = PyTuple_Size(tuple);
    if (count < 0)
        return NULL;
    struct checklist *list = PyMem_Malloc(sizeof(*list) + count * sizeof(*list->checks));
    if (!list)
        return PyErr_NoMemory();
    list->count = count;
    OWNED PyObject *capsule = PyCapsule_New(list, checklist_name, free_checklist);
    if (!capsule)
        PyMem_Free(list);
    for (Py_ssize_t i = 0; capsule && i < count; i++) {
        struct check *check = &list->checks[i];
        if (!PyArg_ParseTuple(PyTuple_GetItem(tuple, i), "iOOO", &check->reading, &check->subject,
                              &check->key, &check->value))
            return NULL;
        check->length = check->reading == LENGTH ? PyLong_AsSsize_t(check->value) : 0;
    }
    return PyErr_Occurred() ? NULL : TSM_TAKE(capsule);
}

static bool holds(const struct check *check)
{
    if (check->reading == LENGTH)
        return PyObject_Size(check->subject) == check->length;
    if (check->reading == ENTRY)
        return PyDict_GetItemWithError(check->subject, check->key) == check->value;
    OWNED PyObject *value = check->reading == ATTRIBUTE
                                ? PyObject_GetAttr(check->subject, check->key)
                                : PyObject_CallFunctionObjArgs(check->key, check->subject, NULL);
    return value == check->value ||
           (value && PyLong_CheckExact(value) && PyLong_CheckExact(check->value) &&
            PyObject_RichCompareBool(value, check->value, Py_EQ) == 1);
}

/* first_doubt(checklist, start): the first check from there on that does not plainly hold, or -1.
 */
static PyObject *first_doubt(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "first_doubt() takes a checklist and an index");
    const struct checklist *list = PyCapsule_GetPointer(args[0], checklist_name);
    if (!list)
        return NULL;
    size_t start = PyLong_AsSize_t(args[1]);
    if (PyErr_Occurred())
        return NULL;
    for (size_t i = start; i < (size_t)list->count; i++) {
        if (!holds(&list->checks[i])) {
            PyErr_Clear(); /* Python reads it again. */
            return PyLong_FromSize_t(i);
        }
    }
    return PyLong_FromLong(-1);
}

bool replay_init(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"replay", replay, METH_VARARGS},
        {"checklist", checklist, METH_O},
        {"first_doubt", METHOD(first_doubt), METH_FASTCALL},
        {NULL},
    };
    return PyModule_AddFunctions(module, functions) == 0;
}
