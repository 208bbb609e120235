/*
 * Lists what some objects refer to, and compares such lists by identity. This is how a pool tells
 * quickly that the globals which it has sent have not changed; see _pool/snapshot.py.
 */
#include "python/ext/extension.h"

/* A dict's own tp_traverse is no use here, because it skips the keys if they are all strings. */
static int visit_dict(PyObject *dict, visitproc visit, void *context)
{
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value);)
        if (visit(key, context) || visit(value, context))
            return -1;
    return 0;
}

/* Visit each object of a list, and then what it refers to. Gives false if a visit says to stop. */
static bool walk(PyObject *objects, visitproc visit, void *context)
{
    for (Py_ssize_t i = 0; i < PyList_Size(objects); i++) {
        PyObject *object = PyList_GetItem(objects, i);
        traverseproc traverse = PyDict_CheckExact(object)
                                    ? visit_dict
                                    : (traverseproc)PyType_GetSlot(Py_TYPE(object), Py_tp_traverse);
        if (visit(object, context) || (traverse && traverse(object, visit, context)))
            return false;
    }
    return true;
}

static int append(PyObject *object, void *list)
{
    return PyList_Append(list, object);
}

static PyObject *referents(PyObject *Py_UNUSED(module), PyObject *objects)
{
    OWNED PyObject *list = PyList_New(0);
    return list && walk(objects, append, list) && !PyErr_Occurred() ? TSM_TAKE(list) : NULL;
}

struct comparison {
    PyObject *expected;
    Py_ssize_t position, count;
};

static int differs(PyObject *object, void *context)
{
    struct comparison *comparison = context;
    return comparison->position == comparison->count ||
           PyList_GetItem(comparison->expected, comparison->position++) != object;
}

static PyObject *has_referents(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 2 || !PyList_Check(args[0]) || !PyList_Check(args[1]))
        return PyErr_Format(PyExc_TypeError, "has_referents() takes two lists");
    struct comparison comparison = {args[1], 0, PyList_Size(args[1])};
    return PyBool_FromLong(walk(args[0], differs, &comparison) &&
                           comparison.position == comparison.count);
}

static PyMethodDef functions[] = {
    {"referents", referents, METH_O, "A list's objects, each followed by what it refers to."},
    {"has_referents", METHOD(has_referents), METH_FASTCALL,
     "Whether referents() would give the very same objects again."},
    {NULL},
};

bool referents_init(PyObject *module)
{
    return PyModule_AddFunctions(module, functions) == 0;
}
