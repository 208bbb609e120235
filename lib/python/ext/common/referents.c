/*
 * Lists what some objects refer to, compares such lists by identity, and hashes buffers. This is
 * how a pool tells quickly that the globals which it has sent have not changed; see
 * _code/snapshot.py.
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

static uint64_t fold(uint64_t a, uint64_t b)
{
    __uint128_t product = (__uint128_t)(a ^ 0xa0761d6478bd642f) * (b ^ 0xe7037ed1a0b428db);
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

enum { LANES = 4, STEP = 2 * LANES * sizeof(uint64_t) };

static inline void absorb(uint64_t lanes[LANES], const char *bytes)
{
    for (size_t i = 0; i < LANES; i++) {
        uint64_t words[2];
        memcpy(words, bytes + i * sizeof(words), sizeof(words));
        lanes[i] = fold(words[0], words[1] ^ lanes[i]);
    }
}

/*
 * A multiply-and-fold hash, as wyhash is. It keeps up with memory, where those of hashlib and zlib
 * are several times slower, and a pool may hash a large array at every call.
 */
static PyObject *digest(PyObject *Py_UNUSED(module), PyObject *args)
{
    TSM_CLEANUP(PyBuffer_Release) Py_buffer data = {0};
    unsigned long long state;
    if (!PyArg_ParseTuple(args, "y*K", &data, &state))
        return NULL;
    size_t size = (size_t)data.len, whole = size - size % STEP;
    uint64_t lanes[LANES] = {state, state, state, state};
    for (size_t at = 0; at < whole; at += STEP)
        absorb(lanes, (const char *)data.buf + at);
    char rest[STEP] = {0};
    if (size > whole)
        memcpy(rest, (const char *)data.buf + whole, size - whole);
    absorb(lanes, rest);
    state = size;
    for (size_t i = 0; i < LANES; i++)
        state = fold(state, lanes[i]);
    return PyLong_FromUnsignedLongLong(state);
}

static PyMethodDef functions[] = {
    {"referents", referents, METH_O, "A list's objects, each followed by what it refers to."},
    {"has_referents", METHOD(has_referents), METH_FASTCALL,
     "Whether referents() would give the very same objects again."},
    {"digest", digest, METH_VARARGS, "Hash a buffer, starting from the hash of what came before."},
    {NULL},
};

bool referents_init(PyObject *module)
{
    return PyModule_AddFunctions(module, functions) == 0;
}
