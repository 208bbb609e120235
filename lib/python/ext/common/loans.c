#include "python/ext/common/loans.h"

#include "python/ext/common/errors.h"

/* The loan's numbers are returned as signed, since the codec has no unsigned 64-bit integer. */
static PyObject *lend(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name, *carrier;
    uint64_t id;
    if (!PyArg_ParseTuple(args, "sks", &name, &id, &carrier))
        return NULL;
    struct tenshm_loan loan;
    int code = tenshm_lend(name, id, carrier, &loan);
    return code < 0 ? raise_code(code) : Py_BuildValue("sll", name, loan.carrier, loan.ticket);
}

static PyObject *loan_name(PyObject *Py_UNUSED(module), PyObject *tuple)
{
    const char *name;
    struct tenshm_loan loan;
    if (!PyArg_Parse(tuple, "(skk)", &name, &loan.carrier, &loan.ticket))
        return NULL;
    char text[256];
    int code = tenshm_loan_name(name, &loan, text);
    return code < 0 ? raise_code(code) : PyUnicode_FromString(text);
}

PyObject *redeem_loans(PyObject *Py_UNUSED(module), PyObject *loans)
{
    for (Py_ssize_t i = 0; i < PyTuple_Size(loans); i++) {
        const char *name;
        struct tenshm_loan loan;
        if (!PyArg_Parse(PyTuple_GetItem(loans, i), "(skk)", &name, &loan.carrier, &loan.ticket))
            return NULL;
        tenshm_redeem(name, &loan);
    }
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

bool loans_init(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"lend", lend, METH_VARARGS},
        {"loan_name", loan_name, METH_O},
        {"redeem", redeem_loans, METH_O},
        {NULL},
    };
    return PyModule_AddFunctions(module, functions) == 0;
}
