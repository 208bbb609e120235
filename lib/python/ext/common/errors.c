#include "python/ext/common/errors.h"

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
