/*
 * _core.Connection is a connection to any server. _core.Caller is the base of tenshm.Client, and
 * makes the commonest call without running any Python: the one that brings a lone array, which is
 * a single NumPy array that is in no tuple or dict.
 */
#include "python/ext/common/handle.h"
#include "python/ext/objects/server.h"

/* Only one thread at a time may use a connection. */
struct python_connection {
    struct handle handle;
    /* The dtype and rank with which a lone array needs no conversion. A dtype of 0 means any. */
    bool takes_lone;
    enum tenshm_dtype dtype;
    int row_rank;
};

/*
 * A message's only array is a lone one if it has one of these names. Python sends the first, and
 * the dense engine answers with the second. Python reads them as _core.LONE_NAMES.
 */
static const char *const lone_names[] = {"", "output"};

static PyTypeObject *connection_type;
static PyObject *ndarray_type, *idle_name, *call_in_python_name;

static void connection_release(struct handle *handle)
{
    tenshm_client_close(handle->pointer);
}

static PyObject *connection_open(PyObject *type, PyObject *args)
{
    struct tenshm_client *client = NULL;
    int code = OPEN(args, tenshm_client_open, &client);
    return code < 0 ? raise_code(code)
                    : handle_new(type, client, connection_release, "connection",
                                 tenshm_client_server_id(client));
}

static PyObject *connection_description(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    return lenient_text(tenshm_client_description(handle->pointer));
}

/*
 * take_lone(row, any_dtype) records that the server takes a lone array whose rows have the rank of
 * `row`, and also its dtype unless `any_dtype` is true.
 */
static PyObject *connection_take_lone(PyObject *self, PyObject *args)
{
    struct python_connection *connection = (struct python_connection *)self;
    PyObject *row;
    int any_dtype;
    Py_buffer buffer;
    if (!PyArg_ParseTuple(args, "Op", &row, &any_dtype) ||
        PyObject_GetBuffer(row, &buffer, PyBUF_RECORDS_RO) < 0)
        return NULL;
    connection->dtype = any_dtype ? 0 : buffer_dtype(&buffer);
    connection->takes_lone = any_dtype || connection->dtype;
    connection->row_rank = buffer.ndim;
    PyBuffer_Release(&buffer);
    ndarray_type = ndarray_type ? ndarray_type : PyObject_Type(row);
    return Py_NewRef(Py_None);
}

/* WAIT() repeats this until the answer comes. Only the first success sends the request. */
static int continue_call(struct tenshm_client *client, const struct tenshm_array *inputs,
                         size_t count, bool *sent, double timeout, struct tenshm_answer *answer)
{
    if (!*sent) {
        int code = tenshm_client_send(client, inputs, count, timeout);
        if (code < 0)
            return code;
        *sent = true;
    }
    return tenshm_client_receive(client, timeout, answer);
}

static void insert_row_axis(struct tenshm_array *array)
{
    if (array->ndim < TENSHM_MAX_DIMS)
        memmove(array->shape + 1, array->shape, array->ndim++ * sizeof(*array->shape));
    array->shape[0] = 1;
}

static bool call(struct handle *handle, struct tenshm_array *inputs, size_t count, bool one_row,
                 double timeout, struct tenshm_answer *answer)
{
    for (size_t i = 0; one_row && i < count; i++)
        insert_row_axis(&inputs[i]);
    bool sent = false;
    int code = WAIT(handle, timeout, -ETIMEDOUT,
                    continue_call(handle->pointer, inputs, count, &sent, SLICE, answer));
    return code >= 0 || raise_code(code);
}

static void describe_output(struct tenshm_array *to, const struct tenshm_array *from, bool one_row)
{
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a call that succeeds has arrays. */
    *to = *from;
    if (one_row)
        memmove(to->shape, to->shape + 1, --to->ndim * sizeof(*to->shape));
}

static bool is_lone_name(const char *name)
{
    for (size_t i = 0; i < TSM_COUNT(lone_names); i++)
        if (strcmp(name, lone_names[i]) == 0)
            return true;
    return false;
}

/* Copy an answer out of the client's buffer, as a lone array or as the tuple (names, arrays). */
static PyObject *copy_answer(const struct tenshm_answer *answer, bool one_row)
{
    struct tenshm_array arrays[TENSHM_MAX_CALL_ARRAYS];
    void *data[TENSHM_MAX_CALL_ARRAYS];
    size_t count = answer->count;
    describe_output(arrays, answer->arrays, one_row);
    for (size_t i = 1; i < count; i++)
        describe_output(&arrays[i], &answer->arrays[i], one_row);
    bool is_lone = count == 1 && is_lone_name(arrays->name);
    PyObject *copies = is_lone ? array_allocate(arrays, data) : allocate_all(arrays, count, data);
    for (size_t i = 0; copies && i < count; i++)
        memcpy(data[i], arrays[i].data, tenshm_array_bytes(&arrays[i]));
    return copies;
}

/* call(entries, one_row, timeout) gives what copy_answer() does, and the version. */
static PyObject *connection_call(PyObject *self, PyObject *args)
{
    ENTER(self);
    PyObject *entries;
    int one_row;
    double timeout;
    struct tenshm_answer answer = {0};
    BORROWED struct borrowed inputs = {0};
    if (!PyArg_ParseTuple(args, "OpO&", &entries, &one_row, convert_timeout, &timeout) ||
        !borrow_entries(entries, &inputs) ||
        !call(handle, inputs.arrays, inputs.count, one_row, timeout, &answer))
        return NULL;
    return Py_BuildValue("Nk", copy_answer(&answer, one_row), answer.version);
}

static PyMethodDef connection_methods[] = {
    {"open", connection_open, METH_VARARGS | METH_CLASS},
    {"description", connection_description, METH_NOARGS},
    {"take_lone", connection_take_lone, METH_VARARGS},
    {"call", connection_call, METH_VARARGS},
    {NULL},
};

/* ---- The base of tenshm.Client ------------------------------------------------------------- */

/* Describe `object` if it is a NumPy array that needs no conversion. Never raises. */
static bool borrow_lone(const struct python_connection *connection, PyObject *object,
                        Py_buffer *buffer, struct tenshm_array *array)
{
    if (!connection->takes_lone || (PyObject *)Py_TYPE(object) != ndarray_type)
        return false;
    if (!borrow_buffer(object, buffer, array)) {
        PyErr_Clear();
        return false;
    }
    int extra_axes = buffer->ndim - connection->row_rank;
    return array->dtype && (!connection->dtype || array->dtype == connection->dtype) &&
           (extra_axes == 0 || extra_axes == 1);
}

static PyObject *call_lone(PyObject *self, struct tenshm_array *array, double timeout,
                           uint64_t *version)
{
    ENTER(self);
    bool one_row = (int)array->ndim == ((struct python_connection *)self)->row_rank;
    struct tenshm_answer answer = {0};
    if (!call(handle, array, 1, one_row, timeout, &answer))
        return NULL;
    *version = answer.version;
    return copy_answer(&answer, one_row);
}

static PyObject *call_in_python(PyObject *self, PyObject *inputs, PyObject *timeout,
                                uint64_t *version)
{
    OWNED PyObject *pair =
        PyObject_CallMethodObjArgs(self, call_in_python_name, inputs, timeout, NULL);
    PyObject *output;
    return pair && PyArg_ParseTuple(pair, "Ok", &output, version) ? Py_NewRef(output) : NULL;
}

static PyObject *take_translated_exception(PyObject *self)
{
    OWNED PyObject *error = take_exception();
    return PyObject_CallMethod(self, "_translate", "O", error);
}

/*
 * Make any call of a Client, and give its output. When many workers share a core, the Python that
 * they run is what limits a server. So a call with a lone array runs none, unless it fails or its
 * answer is not a lone array too. All other calls go to Client._call_in_python().
 */
static PyObject *call_server(PyObject *self, PyObject *inputs, PyObject *timeout, uint64_t *version)
{
    double seconds;
    if (!convert_timeout(timeout, &seconds))
        return NULL;
    OWNED PyObject *idle = PyObject_GetAttr(self, idle_name);
    Py_ssize_t count = idle ? PyList_Size(idle) : -1;
    if (count < 0)
        return NULL;
    OWNED PyObject *connection = count ? Py_NewRef(PyList_GetItem(idle, count - 1)) : NULL;
    TSM_CLEANUP(PyBuffer_Release) Py_buffer buffer = {0};
    struct tenshm_array array = {.name = lone_names[0]};
    if (!connection || Py_TYPE(connection) != connection_type ||
        !borrow_lone((struct python_connection *)connection, inputs, &buffer, &array))
        return call_in_python(self, inputs, timeout, version);

    if (PyList_SetSlice(idle, count - 1, count, NULL) < 0)
        return NULL;
    OWNED PyObject *answer = call_lone(connection, &array, seconds, version);
    /*
     * If the server has died, _translate() replaces the list of idle connections. That must happen
     * before this one goes back to the old list, or another thread could take it from there.
     */
    OWNED PyObject *error = answer ? NULL : take_translated_exception(self);
    if ((!answer && !error) || PyList_Append(idle, connection) < 0)
        return NULL;
    if (error) {
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
        return NULL;
    }
    return PyTuple_CheckExact(answer) ? PyObject_CallMethod(self, "_assemble", "(O)", answer)
                                      : TSM_TAKE(answer);
}

/* __call__(inputs, *, timeout=None) gives the output. */
static PyObject *caller_call(PyObject *self, PyObject *args, PyObject *keywords)
{
    static char *names[] = {(char *)"inputs", (char *)"timeout", NULL};
    PyObject *inputs, *timeout = Py_None;
    if (!keywords && PyTuple_Size(args) == 1) /* The commonest form is quicker to read by hand. */
        inputs = PyTuple_GetItem(args, 0);
    else if (!PyArg_ParseTupleAndKeywords(args, keywords, "O|$O:Client", names, &inputs, &timeout))
        return NULL;
    uint64_t version;
    return call_server(self, inputs, timeout, &version);
}

/* _call(inputs, timeout) gives the tuple (output, version). */
static PyObject *caller_call_with_version(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "_call() takes the inputs and a timeout");
    uint64_t version = 0;
    PyObject *output = call_server(self, args[0], args[1], &version);
    return output ? Py_BuildValue("Nk", output, version) : NULL;
}

static bool add_lone_names(PyObject *module)
{
    _Static_assert(TSM_COUNT(lone_names) == 2, "the format below has two strings");
    OWNED PyObject *names = Py_BuildValue("ss", lone_names[0], lone_names[1]);
    return PyModule_AddObjectRef(module, "LONE_NAMES", names) == 0;
}

bool client_init(PyObject *module)
{
    static PyMethodDef methods[] = {
        {"_call", METHOD(caller_call_with_version), METH_FASTCALL},
        {NULL},
    };
    PyType_Slot slots[] = {{Py_tp_call, caller_call}, {Py_tp_methods, methods}, {0}};
    PyType_Spec spec = {"tenshm._core.Caller", 0, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                        slots};
    idle_name = PyUnicode_InternFromString("_idle");
    call_in_python_name = PyUnicode_InternFromString("_call_in_python");
    connection_type = add_handle_type(module, "tenshm._core.Connection",
                                      sizeof(struct python_connection), connection_methods);
    return idle_name && call_in_python_name && connection_type && add_type(module, &spec, NULL) &&
           add_lone_names(module);
}
