/* What the extension's C files share: access to NumPy arrays, and the list of its functions. */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

typedef Py_ssize_t Index;
#define UNROLLED _Pragma("GCC unroll 16")
#define has_avx2() (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))

/* These converters, for "O&" in PyArg_ParseTuple, take a C-contiguous array into a Py_buffer.
   The caller releases it. None gives a buffer whose `obj` is NULL. */
int readable(PyObject *array, void *buffer);
int writable(PyObject *array, void *buffer);
/* These take an array with any strides. */
int readable_strided(PyObject *array, void *buffer);
int writable_strided(PyObject *array, void *buffer);

/* Whether a buffer has this item format (as in Python's `struct`) and exactly these sizes. */
bool has_layout(const Py_buffer *buffer, const char *format, int axes, const Py_ssize_t *sizes);
#define SIZES(...) ((const Py_ssize_t[]){__VA_ARGS__})
#define IS_ARRAY(buffer, format, ...) \
    has_layout(buffer, format, sizeof SIZES(__VA_ARGS__) / sizeof(Py_ssize_t), SIZES(__VA_ARGS__))

/* convolution.c */
PyObject *vector_widths(PyObject *module, PyObject *no_arguments);
PyObject *pooled_convolution(PyObject *module, PyObject *arguments);
PyObject *pooled_convolution_backward(PyObject *module, PyObject *arguments);

/* low_rank.c */
PyObject *add_low_rank(PyObject *module, PyObject *arguments);

/* trees.c */
PyObject *leaf_histogram(PyObject *module, PyObject *arguments);
