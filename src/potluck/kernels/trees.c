/* The histogram of one leaf's rows, on which boosted trees spend most of their time.

   tasks/trees/histograms.py explains the arrays, and has the same function in Python. */
#include "kernels.h"

#include <stdlib.h>
#include <string.h>

/* A histogram's cell has three sums. With room for a fourth, one vector instruction adds them. */
typedef double Cell __attribute__((vector_size(32)));

enum { BINS, STARTS, TERMS, ROWS, HISTOGRAM, ARRAYS };
enum { ROWS_AHEAD = 12 }; /* a leaf's rows lie far apart, so each is fetched before its turn */

/* Add each row's terms to its cell in each column. Return false if an index is out of range. */
static inline bool add_rows(const Py_buffer *a, Cell *cells) {
    size_t all_rows = a[BINS].shape[0], columns = a[BINS].shape[1];
    size_t count = a[ROWS].shape[0], cell_count = a[HISTOGRAM].shape[0];
    const uint16_t *bins = a[BINS].buf;
    const int32_t *starts = a[STARTS].buf;
    const double(*terms)[3] = a[TERMS].buf;
    const int32_t *rows = a[ROWS].buf;
    for (size_t i = 0; i < count; i++) {
        size_t row = rows[i], later = rows[Py_MIN(i + ROWS_AHEAD, count - 1)];
        if (row >= all_rows || later >= all_rows) return false;
        __builtin_prefetch(bins + later * columns);
        __builtin_prefetch(bins + (later + 1) * columns);
        __builtin_prefetch(terms + later);
        __builtin_prefetch(terms + later + 1);
        Cell term = {terms[row][0], terms[row][1], terms[row][2]};
        for (size_t column = 0; column < columns; column++) {
            size_t cell = (size_t)starts[column] + bins[row * columns + column];
            if (cell >= cell_count) return false;
            cells[cell] += term;
        }
    }
    return true;
}

#ifdef __x86_64__
__attribute__((target("avx2"), flatten))
static bool add_rows_avx2(const Py_buffer *a, Cell *cells) {
    return add_rows(a, cells);
}
#endif

static bool add_rows_fastest(const Py_buffer *a, Cell *cells) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) return add_rows_avx2(a, cells);
#endif
    return add_rows(a, cells);
}

static bool fit_together(const Py_buffer *a) {
    return a[BINS].ndim == 2 && a[ROWS].ndim == 1 && a[HISTOGRAM].ndim == 2 &&
           IS_ARRAY(&a[BINS], "H", a[BINS].shape[0], a[BINS].shape[1]) &&
           IS_ARRAY(&a[STARTS], "i", a[BINS].shape[1]) &&
           IS_ARRAY(&a[TERMS], "d", a[BINS].shape[0], 3) &&
           IS_ARRAY(&a[ROWS], "i", a[ROWS].shape[0]) &&
           IS_ARRAY(&a[HISTOGRAM], "d", a[HISTOGRAM].shape[0], 3);
}

/* Write the histogram without Python's lock, or set an exception. */
static void write_histogram(const Py_buffer *a) {
    size_t count = a[HISTOGRAM].shape[0];
    double(*histogram)[3] = a[HISTOGRAM].buf;
    Cell *cells = aligned_alloc(sizeof(Cell), (count + 1) * sizeof(Cell));
    if (!cells) return (void)PyErr_NoMemory();
    PyThreadState *thread = PyEval_SaveThread();
    bool is_in_range = add_rows_fastest(a, memset(cells, 0, count * sizeof(Cell)));
    for (size_t cell = 0; cell < count; cell++)
        memcpy(histogram[cell], &cells[cell], sizeof *histogram);
    free(cells);
    PyEval_RestoreThread(thread);
    if (!is_in_range) PyErr_SetString(PyExc_ValueError, "A row or a bin is out of range.");
}

/* leaf_histogram(bins, starts, terms, rows, histogram) writes the last array. Their shapes are
   [all rows, columns], [columns], [all rows, 3], [the leaf's rows] and [cells, 3]. */
PyObject *leaf_histogram(PyObject *module, PyObject *arguments) {
    Py_buffer a[ARRAYS] = {0};
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&O&", readable, &a[BINS], readable, &a[STARTS],
                          readable, &a[TERMS], readable, &a[ROWS], writable, &a[HISTOGRAM]))
        return NULL;
    if (fit_together(a)) write_histogram(a);
    else PyErr_SetString(PyExc_ValueError, "The arrays do not fit one histogram.");
    for (int i = 0; i < ARRAYS; i++) PyBuffer_Release(&a[i]);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}
