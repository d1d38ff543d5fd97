/* The low-rank corrections of a linear layer, when many simulated sites train at once.

   Each site needs two products of matrices that have only a few rows. A matrix library spends most
   of such a product on copying its arguments into a layout of its own. These loops copy nothing.
   `LowRankMatrices`, in simulation/vectorized/linear.py, explains the formula. */
#include "kernels.h"

#include <stdlib.h>

/* A "tile" is the sums that a loop keeps in registers: two vectors for each of ROWS rows of x. */
enum { ROWS = 5, LANES = 8 };

/* One site's matrices: product [rows, outputs], x [rows, inputs], near [seen, inputs],
   far [seen, outputs], factors [seen], and room for overlaps [rows, seen]. */
typedef struct {
    Index rows, seen, inputs, outputs;
    float *product, *overlaps;
    const float *x, *near, *far, *factors;
} Site;

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2,fma")))
#define LOAD _mm256_loadu_ps
#define LOAD_PART _mm256_maskload_ps
#define FOR_TILE(r, i) UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int i = 0; i < 2; i++)

/* Return the mask of a vector's lanes that lie within a row, if `left` values of the row remain. */
AVX2 static inline __m256i within(Index left) {
    __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(Py_MIN(left, LANES)), lanes);
}

/* overlaps = factors * (x @ near.T). A tile at the edge reads the last row more than once.

   near and far have left the cache since the last SGD step. So this fetches the next two rows of
   near while it computes, and the rows of far that add_overlaps will read. */
AVX2 static void find_overlaps(const Site s) {
    Index whole = s.inputs - s.inputs % LANES;
    __m256i rest = within(s.inputs - whole);
    for (Index past = 0; past < s.seen; past += 2) {
        for (Index k = 0; k < 2 * s.outputs; k += 2 * LANES)
            __builtin_prefetch(s.far + past * s.outputs + k);
        for (Index row = 0; row < s.rows; row += ROWS) {
            const float *x[ROWS], *near[2];
            __m256 sums[ROWS][2];
            FOR_TILE(r, i) {
                x[r] = s.x + Py_MIN(row + r, s.rows - 1) * s.inputs;
                near[i] = s.near + Py_MIN(past + i, s.seen - 1) * s.inputs;
                sums[r][i] = LOAD_PART(x[r] + whole, rest) * LOAD_PART(near[i] + whole, rest);
            }
            for (Index k = 0; k < whole; k += LANES) {
                __builtin_prefetch(near[1] + s.inputs + 2 * k);
                FOR_TILE(r, i) sums[r][i] += LOAD(x[r] + k) * LOAD(near[i] + k);
            }
            FOR_TILE(r, i) if (row + r < s.rows && past + i < s.seen) {
                __m256 pairs = _mm256_hadd_ps(sums[r][0], sums[r][1]);
                __m256 halves = _mm256_hadd_ps(pairs, pairs);
                s.overlaps[(row + r) * s.seen + past + i] =
                    s.factors[past + i] * (halves[i] + halves[4 + i]);
            }
        }
    }
}

/* product += overlaps @ far */
AVX2 static void add_overlaps(const Site s) {
    for (Index k = 0; k < s.outputs; k += 2 * LANES)
        for (Index row = 0; row < s.rows; row += ROWS) {
            __m256i masks[2] = {within(s.outputs - k), within(s.outputs - k - LANES)};
            __m256 sums[ROWS][2] = {0};
            for (Index past = 0; past < s.seen; past++)
                FOR_TILE(r, i) {
                    __m256 far = LOAD_PART(s.far + past * s.outputs + k + i * LANES, masks[i]);
                    sums[r][i] += s.overlaps[Py_MIN(row + r, s.rows - 1) * s.seen + past] * far;
                }
            FOR_TILE(r, i) if (row + r < s.rows) {
                float *out = s.product + (row + r) * s.outputs + k + i * LANES;
                if (k + 2 * LANES <= s.outputs) /* a masked store is slow on some processors */
                    _mm256_storeu_ps(out, LOAD(out) + sums[r][i]);
                else
                    _mm256_maskstore_ps(out, masks[i], LOAD_PART(out, masks[i]) + sums[r][i]);
            }
        }
}

/* Add one site's correction, or return False if this processor cannot. */
static bool correct(const Site site) {
    if (!has_avx2()) return false;
    find_overlaps(site);
    add_overlaps(site);
    return true;
}

#else

static bool correct(const Site site) {
    return false;
}

#endif

enum { PRODUCT, X, NEAR, FAR, FACTORS, ARRAYS };

/* Check that the arrays fit together, and add every site's correction. */
static PyObject *correct_all(const Py_buffer *a, Index seen) {
    if (a[X].ndim != 3 || a[FAR].ndim != 3) goto misfit;
    Index sites = a[X].shape[0], rows = a[X].shape[1], inputs = a[X].shape[2];
    Index stored = a[FAR].shape[0], history = a[FAR].shape[1], outputs = a[FAR].shape[2];
    if (!a[X].len || !a[FAR].len || sites > stored || seen < 1 || seen > history ||
        !IS_ARRAY(&a[PRODUCT], "f", sites, rows, outputs) ||
        !IS_ARRAY(&a[X], "f", sites, rows, inputs) ||
        !IS_ARRAY(&a[NEAR], "f", stored, history, inputs) ||
        !IS_ARRAY(&a[FAR], "f", stored, history, outputs) ||
        !IS_ARRAY(&a[FACTORS], "f", stored, history))
        goto misfit;
    Site s = {rows, seen, inputs, outputs, a[PRODUCT].buf, calloc(rows, seen * sizeof(float)),
              a[X].buf, a[NEAR].buf, a[FAR].buf, a[FACTORS].buf};
    if (!s.overlaps) return PyErr_NoMemory();
    while (sites && correct(s)) {
        sites--, s.product += rows * outputs, s.x += rows * inputs;
        s.near += history * inputs, s.far += history * outputs, s.factors += history;
    }
    free(s.overlaps);
    return PyBool_FromLong(!sites);
misfit:
    return PyErr_Format(PyExc_ValueError, "The arrays do not fit one low-rank correction.");
}

/* add_low_rank(product, x, near, far, factors, seen) adds (factors * (x @ near.T)) @ far to
   product, for each site of x. Every array has the sites as its first axis, and only the first
   `seen` rows of a site's near, far and factors count. Without AVX2 it adds nothing, and returns
   False. */
PyObject *add_low_rank(PyObject *module, PyObject *arguments) {
    Py_buffer a[ARRAYS] = {0};
    Index seen;
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&O&n", writable, &a[PRODUCT], readable, &a[X],
                          readable, &a[NEAR], readable, &a[FAR], readable, &a[FACTORS], &seen))
        return NULL;
    PyObject *result = correct_all(a, seen);
    for (int i = 0; i < ARRAYS; i++) PyBuffer_Release(&a[i]);
    return result;
}
