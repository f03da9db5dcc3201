// The library's entry point. It stands in for the shim library that mypyc makes for each module.
#include <Python.h>

PyObject *PyInit_jetray__mypyc(void);

// Runs one module of the library, given the capsule that holds its init function.
static PyObject *start(PyObject *library, PyObject *capsule) {
    PyObject *(*init)(void) = PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule));
    return init == NULL ? NULL : init();
}

static PyMethodDef methods[] = {{"start", start, METH_O, NULL}, {NULL, NULL, 0, NULL}};

PyMODINIT_FUNC PyInit_native(void) {
    PyObject *library = PyInit_jetray__mypyc();
    if (library != NULL && PyModule_AddFunctions(library, methods) < 0) {
        Py_CLEAR(library);
    }
    return library;
}
