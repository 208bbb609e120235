/*
 * Checks that the Python state which a graphed step reads has not changed. The checks run before
 * every replay, and would take longer than the replay itself in Python. guards.py makes the list.
 */
#include "python/ext/extension.h"

/* The order is that of _READINGS in guards.py. */
enum reading { LENGTH, ENTRY, ATTRIBUTE, CALL };

/*
 * One value that must stay the same. Depending on `reading`, it is len(subject), subject.get(key),
 * getattr(subject, key) or key(subject).
 */
struct guard_check {
    enum reading reading;
    PyObject *subject, *key, *value; /* Borrowed from the tuple that the list was made from. */
    Py_ssize_t length;               /* For LENGTH, `value` as a C integer. */
};

struct checklist {
    Py_ssize_t count;
    struct guard_check checks[];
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
        struct guard_check *check = &list->checks[i];
        if (!PyArg_ParseTuple(PyTuple_GetItem(tuple, i), "iOOO", &check->reading, &check->subject,
                              &check->key, &check->value))
            return NULL;
        check->length = check->reading == LENGTH ? PyLong_AsSsize_t(check->value) : 0;
    }
    return PyErr_Occurred() ? NULL : TSM_TAKE(capsule);
}

/* Compares ints by value and all else by identity. A failure may leave an exception set. */
static bool is_unchanged(const struct guard_check *check)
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

/*
 * first_mismatch(checklist, start) gives the index of the first check from `start` on that fails,
 * or -1. The caller must repeat that check, because the new value may be equal to the old one.
 */
static PyObject *first_mismatch(PyObject *Py_UNUSED(module), PyObject *const *args,
                                Py_ssize_t count)
{
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "first_mismatch() takes a checklist and an index");
    const struct checklist *list = PyCapsule_GetPointer(args[0], checklist_name);
    if (!list)
        return NULL;
    size_t start = PyLong_AsSize_t(args[1]);
    if (PyErr_Occurred())
        return NULL;
    for (size_t i = start; i < (size_t)list->count; i++) {
        if (!is_unchanged(&list->checks[i])) {
            PyErr_Clear(); /* The caller repeats the check, and meets the exception there. */
            return PyLong_FromSize_t(i);
        }
    }
    return PyLong_FromLong(-1);
}

bool checklist_init(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"checklist", checklist, METH_O},
        {"first_mismatch", METHOD(first_mismatch), METH_FASTCALL},
        {NULL},
    };
    return PyModule_AddFunctions(module, functions) == 0;
}
