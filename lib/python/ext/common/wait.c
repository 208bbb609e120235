/* What every call into the library needs: its arguments, its errors, and waits that end. */
#include "python/ext/extension.h"

#include <time.h>

/*
 * A signal that lands on another thread, or just before a sleep, interrupts nothing. So waits are
 * cut into slices, which end when the library's own sleeps do and so add no wake-ups.
 */
#define SLICE_PERIOD 0.5

static PyObject *invalid_input, *peer_died;

bool errors_init(PyObject *module)
{
    OWNED PyObject *bases = PyTuple_Pack(2, PyExc_OSError, PyExc_ValueError);
    if (!bases)
        return false;
    invalid_input = PyErr_NewExceptionWithDoc(
        "tenshm.InvalidInput", "An argument or a file that the library refused.", bases, NULL);
    peer_died =
        PyErr_NewExceptionWithDoc("tenshm.PeerDied", "The process that a wait depended on is gone.",
                                  PyExc_ConnectionError, NULL);
    return PyModule_AddObjectRef(module, "InvalidInput", invalid_input) == 0 &&
           PyModule_AddObjectRef(module, "PeerDied", peer_died) == 0;
}

PyObject *lenient_text(const char *text)
{
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
}

PyObject *raise_code(int code)
{
    if (code == RAISED)
        return NULL;
    OWNED PyObject *message = lenient_text(tenshm_error());
    if (!message)
        return NULL;
    if (code == -ERANGE) {
        PyErr_SetObject(PyExc_IndexError, message);
        return NULL;
    }
    /* OSError picks its own subclass, such as FileNotFoundError, from the number. */
    bool death = code == -EOWNERDEAD || code == -ENOTRECOVERABLE;
    PyObject *type = code == -EINVAL ? invalid_input : death ? peer_died : PyExc_OSError;
    OWNED PyObject *error = PyObject_CallFunction(type, "iO", -code, message);
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    return NULL;
}

PyObject *none_or_raise(int code)
{
    return code < 0 ? raise_code(code) : Py_NewRef(Py_None);
}

PyObject *take_exception(void)
{
    OWNED PyObject *type = NULL;
    OWNED PyObject *traceback = NULL;
    PyObject *error;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    return error;
}

int convert_timeout(PyObject *object, void *seconds)
{
    double value = object == Py_None ? INFINITY : PyFloat_AsDouble(object);
    if (!(value >= 0)) {
        if (!PyErr_Occurred())
            PyErr_SetString(PyExc_ValueError, "'timeout' must be a non-negative number");
        return 0;
    }
    *(double *)seconds = value;
    return 1;
}

int convert_pointer(PyObject *object, void *pointer)
{
    *(void **)pointer = PyLong_AsVoidPtr(object);
    return !PyErr_Occurred();
}

static Py_ssize_t position_of(const char *const *names, PyObject *keyword)
{
    for (Py_ssize_t i = 0; names[i]; i++)
        if (PyUnicode_CompareWithASCIIString(keyword, names[i]) == 0)
            return i;
    return -1;
}

bool parse_fast(const char *function, const char *const *names, Py_ssize_t required,
                PyObject *const *args, Py_ssize_t count, PyObject *keywords, PyObject **values)
{
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!names[i])
            return PyErr_Format(PyExc_TypeError, "%s() takes at most %zd arguments", function, i);
        values[i] = args[i];
    }
    for (Py_ssize_t i = 0; keywords && i < PyTuple_Size(keywords); i++) {
        PyObject *keyword = PyTuple_GetItem(keywords, i);
        Py_ssize_t position = position_of(names, keyword);
        if (position < count)
            return PyErr_Format(PyExc_TypeError, "%s() got an unexpected or repeated argument %R",
                                function, keyword);
        values[position] = args[count + i];
    }
    for (Py_ssize_t i = count; i < required; i++)
        if (!values[i])
            return PyErr_Format(PyExc_TypeError, "%s() needs the argument '%s'", function,
                                names[i]);
    return true;
}

double seconds_now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void next_slice(struct wait *wait, double time)
{
    /* A little past the library's tick, at which it checks on its peers. */
    double tick = (floor(time / SLICE_PERIOD) + 1) * SLICE_PERIOD + 1e-6;
    wait->slice = fmax(0, fmin(tick, wait->deadline) - time);
}

void wait_begin(struct wait *wait)
{
    double time = seconds_now();
    wait->deadline = time + wait->timeout;
    next_slice(wait, time);
}

bool wait_again(struct wait *wait, int *code)
{
    if (*code != -EINTR && *code != wait->expired)
        return false;
    double time = seconds_now();
    if (*code == wait->expired && time >= wait->deadline)
        return false;
    if (PyErr_CheckSignals() == 0 && wait->handle && wait->handle->closed)
        raise_closed(wait->handle);
    if (PyErr_Occurred()) {
        *code = RAISED;
        return false;
    }
    next_slice(wait, time);
    return true;
}
