/* tenshm._core.Trainer. _train.py checks the types of its arguments, and drives it. */
#include "python/ext/common/handle.h"
#include "python/ext/objects/dataset.h"

enum { HELD_COUNT = 4 };

struct trainer {
    struct handle handle;
    /* The trainer is a user of its training, test and initial datasets and of its metrics ring. */
    struct handle *held[HELD_COUNT]; /* Those that were not given are NULL. */
};

static void release_held(struct handle **held)
{
    for (size_t i = 0; i < HELD_COUNT; i++) {
        if (!held[i])
            continue;
        handle_leave(held[i]);
        Py_DECREF(&TSM_TAKE(held[i])->ob_base);
    }
}

static void release_pointer(struct handle *handle)
{
    tenshm_trainer_close(handle->pointer);
}

static void release(struct handle *handle)
{
    release_pointer(handle);
    release_held(((struct trainer *)handle)->held);
}

struct train_arguments {
    struct tenshm_train_options options;
    struct handle *held[HELD_COUNT];
    struct tenshm_hidden *hidden;
};

static void release_arguments(struct train_arguments *arguments)
{
    release_held(arguments->held);
    free(arguments->hidden);
}

static bool hold_objects(struct train_arguments *arguments, PyObject *objects)
{
    void *pointers[HELD_COUNT] = {0};
    for (size_t i = 0; i < HELD_COUNT; i++) {
        PyObject *object = PyTuple_GetItem(objects, (Py_ssize_t)i);
        if (object == Py_None)
            continue;
        if (!object || !(arguments->held[i] = handle_enter(object)))
            return false;
        Py_INCREF(object);
        pointers[i] = arguments->held[i]->pointer;
    }
    arguments->options.dataset = pointers[0];
    arguments->options.test = pointers[1];
    arguments->options.init = pointers[2];
    arguments->options.metrics = pointers[3];
    return true;
}

/* _train.py passes each list as a bytes object of 64-bit items. */
static const void *items_of(PyObject *bytes, size_t *count)
{
    *count = (size_t)PyBytes_Size(bytes) / sizeof(uint64_t);
    return PyBytes_AsString(bytes);
}

static bool read_lists(struct train_arguments *arguments, PyObject *lists)
{
    struct tenshm_train_options *options = &arguments->options;
    PyObject *hidden, *rates, *decays, *seeds;
    if (!PyArg_ParseTuple(lists, "O!SSS", &PyTuple_Type, &hidden, &rates, &decays, &seeds))
        return false;
    options->learning_rates = items_of(rates, &options->learning_rate_count);
    options->weight_decays = items_of(decays, &options->weight_decay_count);
    options->seeds = items_of(seeds, &options->seed_count);
    options->hidden_count = (size_t)PyTuple_Size(hidden);
    options->hidden = arguments->hidden =
        calloc(options->hidden_count + 1, sizeof(*arguments->hidden));
    if (!arguments->hidden)
        return PyErr_NoMemory();
    for (size_t i = 0; i < options->hidden_count; i++)
        arguments->hidden[i].widths =
            items_of(PyTuple_GetItem(hidden, (Py_ssize_t)i), &arguments->hidden[i].count);
    return !PyErr_Occurred();
}

static bool read_settings(struct tenshm_train_options *options, PyObject *settings)
{
    int stream, shuffle, resume, replace;
    PyObject *out;
    if (!PyArg_ParseTuple(settings, "i(ssp)(zzzdk)(iidkkp)(kzI)(Opp)", &options->device,
                          &options->input, &options->labels, &stream, &options->activation,
                          &options->output_activation, &options->layers, &options->input_scale,
                          &options->classes, &options->loss, &options->optimizer,
                          &options->momentum, &options->batch, &options->epochs, &shuffle,
                          &options->report_steps, &options->publish, &options->publish_flags, &out,
                          &resume, &replace))
        return false;
    options->stream = stream;
    options->no_shuffle = !shuffle;
    options->resume = resume;
    options->replace = replace;
    return out == Py_None || PyArg_Parse(out, "y", &options->out);
}

static PyObject *trainer_metrics_bytes(PyObject *Py_UNUSED(type), PyObject *lists)
{
    TSM_CLEANUP(release_arguments) struct train_arguments arguments = {0};
    if (!read_lists(&arguments, lists))
        return NULL;
    return PyLong_FromSize_t(tenshm_train_metrics_bytes(&arguments.options));
}

static PyObject *trainer_create(PyObject *type, PyObject *args)
{
    TSM_CLEANUP(release_arguments) struct train_arguments arguments = {0};
    PyObject *objects, *lists, *settings;
    if (!PyArg_ParseTuple(args, "OOO", &objects, &lists, &settings) ||
        !hold_objects(&arguments, objects) || !read_lists(&arguments, lists) ||
        !read_settings(&arguments.options, settings))
        return NULL;
    struct tenshm_trainer *created;
    int code = WITHOUT_GIL(tenshm_trainer_create(&arguments.options, &created));
    if (code < 0)
        return raise_code(code);
    struct trainer *trainer = (struct trainer *)handle_new(type, created, release_pointer, "", 0);
    if (!trainer)
        return NULL;
    for (size_t i = 0; i < HELD_COUNT; i++)
        trainer->held[i] = TSM_TAKE(arguments.held[i]);
    trainer->handle.release = release;
    return &trainer->handle.ob_base;
}

static PyObject *trainer_advance(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    int code = WITHOUT_GIL(tenshm_trainer_advance(handle->pointer));
    return code < 0 ? raise_code(code) : PyBool_FromLong(code);
}

static PyObject *trainer_save(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    return none_or_raise(WITHOUT_GIL(tenshm_trainer_save(handle->pointer)));
}

static PyObject *trainer_metrics(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    struct tenshm_ring *ring = ((struct trainer *)self)->held[HELD_COUNT - 1]->pointer;
    char text[TENSHM_METRICS_BYTES];
    struct tenshm_message message = {0};
    int code = tenshm_ring_get(ring, text, sizeof(text), 0, &message);
    if (code == -ETIMEDOUT)
        return Py_NewRef(Py_None);
    return code < 0 ? raise_code(code) : PyBytes_FromStringAndSize(text, (Py_ssize_t)message.size);
}

static PyObject *trainer_trials(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    size_t count;
    const struct tenshm_trial *trial = tenshm_trainer_trials(handle->pointer, &count);
    OWNED PyObject *list = PyList_New(0);
    for (size_t i = 0; list && i < count; i++, trial++) {
        OWNED PyObject *item = Py_BuildValue(
            "y#ddkkNdddd", trial->hidden.widths, trial->hidden.count * sizeof(uint64_t),
            trial->learning_rate, trial->weight_decay, trial->seed, trial->epochs,
            PyBool_FromLong(trial->diverged), trial->train.loss, trial->train.accuracy,
            trial->test.loss, trial->test.accuracy);
        if (!item || PyList_Append(list, item) < 0)
            return NULL;
    }
    return TSM_TAKE(list);
}

static PyObject *trainer_weights(PyObject *self, PyObject *args)
{
    ENTER(self);
    PyObject *type;
    size_t trial;
    if (!PyArg_ParseTuple(args, "Ok", &type, &trial))
        return NULL;
    struct tenshm_dataset *weights = NULL;
    int code = WITHOUT_GIL(tenshm_trainer_weights(handle->pointer, trial, &weights));
    return dataset_wrap(type, code, weights);
}

static PyMethodDef methods[] = {
    {"metrics_bytes", trainer_metrics_bytes, METH_O | METH_CLASS},
    {"create", trainer_create, METH_VARARGS | METH_CLASS},
    {"advance", trainer_advance, METH_NOARGS},
    {"save", trainer_save, METH_NOARGS},
    {"next_metrics", trainer_metrics, METH_NOARGS},
    {"trials", trainer_trials, METH_NOARGS},
    {"weights", trainer_weights, METH_VARARGS},
    {NULL},
};

bool trainer_init(PyObject *module)
{
    return add_handle_type(module, "tenshm._core.Trainer", sizeof(struct trainer), methods);
}
