/* The Python module `potluck.kernels._compiled`. Its functions check every array that they get. */
#include "kernels.h"

#include <string.h>

static int take_buffer(PyObject *array, Py_buffer *buffer, int flags) {
    if (!array) { /* a later argument was refused */
        PyBuffer_Release(buffer);
        return 1;
    }
    *buffer = (Py_buffer){0};
    if (array != Py_None && PyObject_GetBuffer(array, buffer, flags | PyBUF_FORMAT) < 0) return 0;
    return Py_CLEANUP_SUPPORTED;
}

int readable(PyObject *array, void *buffer) {
    return take_buffer(array, buffer, PyBUF_C_CONTIGUOUS);
}

int writable(PyObject *array, void *buffer) {
    return take_buffer(array, buffer, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
}

int readable_strided(PyObject *array, void *buffer) {
    return take_buffer(array, buffer, PyBUF_STRIDED_RO);
}

int writable_strided(PyObject *array, void *buffer) {
    return take_buffer(array, buffer, PyBUF_STRIDED);
}

bool has_layout(const Py_buffer *buffer, const char *format, int axes, const Py_ssize_t *sizes) {
    return buffer->obj && buffer->ndim == axes && !strcmp(buffer->format, format) &&
           !memcmp(buffer->shape, sizes, axes * sizeof *sizes);
}

static PyMethodDef functions[] = {
    {"vector_widths", vector_widths, METH_NOARGS, NULL},
    {"pooled_convolution", pooled_convolution, METH_VARARGS, NULL},
    {"pooled_convolution_backward", pooled_convolution_backward, METH_VARARGS, NULL},
    {"add_low_rank", add_low_rank, METH_VARARGS, NULL},
    {"leaf_histogram", leaf_histogram, METH_VARARGS, NULL},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_compiled", .m_methods = functions};

PyMODINIT_FUNC PyInit__compiled(void) {
    return PyModuleDef_Init(&definition);
}
