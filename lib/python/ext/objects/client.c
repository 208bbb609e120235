/* A connection to any server, and the commonest call through one. */
#include "python/ext/common/handle.h"
#include "python/ext/objects/server.h"

/* For one thread at a time. */
struct connection {
    struct handle handle;
    /* What a lone array must be to need no conversion. A dtype of 0 stands for any. */
    bool takes_lone;
    enum tenshm_dtype dtype;
    int row_rank;
};

static PyTypeObject *connection_type;
static PyObject *ndarray_type, *idle_name;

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

/* take_lone(row, any_dtype): the server takes one array, whose rows have this dtype and rank. */
static PyObject *connection_take_lone(PyObject *self, PyObject *args)
{
    struct connection *connection = (struct connection *)self;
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

/* One slice of a call, which sends only once. */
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

/* A lone array, or the tuple (names, arrays). */
static PyObject *copy_answer(const struct tenshm_answer *answer, bool one_row)
{
    struct tenshm_array arrays[TENSHM_MAX_CALL_ARRAYS];
    void *data[TENSHM_MAX_CALL_ARRAYS];
    size_t count = answer->count;
    describe_output(arrays, answer->arrays, one_row);
    for (size_t i = 1; i < count; i++)
        describe_output(&arrays[i], &answer->arrays[i], one_row);
    bool is_lone = count == 1 && (!*arrays->name || strcmp(arrays->name, "output") == 0);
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

/* Describe a NumPy array, if the server takes it as it is. Raises nothing. */
static bool borrow_lone(const struct connection *connection, PyObject *object, Py_buffer *buffer,
                        struct tenshm_array *array)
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

static PyObject *call_lone(PyObject *self, struct tenshm_array *array)
{
    ENTER(self);
    bool one_row = (int)array->ndim == ((struct connection *)self)->row_rank;
    struct tenshm_answer answer = {0};
    return call(handle, array, 1, one_row, INFINITY, &answer) ? copy_answer(&answer, one_row)
                                                              : NULL;
}

static PyObject *call_in_python(PyObject *self, PyObject *args, PyObject *keywords)
{
    OWNED PyObject *method = PyObject_GetAttrString(self, "_output_of");
    return method ? PyObject_Call(method, args, keywords) : NULL;
}

static PyObject *take_translated_exception(PyObject *self)
{
    OWNED PyObject *error = take_exception();
    return PyObject_CallMethod(self, "_translate", "O", error);
}

/*
 * With many workers to a core, their Python is what limits a server. So a call that has one NumPy
 * array and no timeout runs none, unless it fails or its answer has a structure.
 */
static PyObject *caller_call(PyObject *self, PyObject *args, PyObject *keywords)
{
    OWNED PyObject *idle = PyObject_GetAttr(self, idle_name);
    Py_ssize_t count = idle ? PyList_Size(idle) : -1;
    if (count < 0)
        return NULL;
    OWNED PyObject *connection = count ? Py_NewRef(PyList_GetItem(idle, count - 1)) : NULL;
    TSM_CLEANUP(PyBuffer_Release) Py_buffer buffer = {0};
    struct tenshm_array array = {.name = ""};
    if (keywords || PyTuple_Size(args) != 1 || !connection ||
        Py_TYPE(connection) != connection_type ||
        !borrow_lone((struct connection *)connection, PyTuple_GetItem(args, 0), &buffer, &array))
        return call_in_python(self, args, keywords);

    if (PyList_SetSlice(idle, count - 1, count, NULL) < 0)
        return NULL;
    OWNED PyObject *answer = call_lone(connection, &array);
    /* In this order, so that no thread takes a connection whose server has died. */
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

bool client_init(PyObject *module)
{
    PyType_Slot slots[] = {{Py_tp_call, caller_call}, {0}};
    PyType_Spec spec = {"tenshm._core.Caller", 0, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                        slots};
    idle_name = PyUnicode_InternFromString("_idle");
    connection_type = add_handle_type(module, "tenshm._core.Connection", sizeof(struct connection),
                                      connection_methods);
    return idle_name && connection_type && add_type(module, &spec, NULL);
}
