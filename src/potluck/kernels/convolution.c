/* A convolution, a 2x2 max-pool and a ReLU in one pass that never stores the full-size map.

   A "window" is the four outputs of the convolution that are pooled into one. Only its largest, the
   "winner", has a gradient, and none where the ReLU is off. So the backward pass does at most a
   quarter of a dense one's work. That shortcut differs from PyTorch if a value is not finite, since
   0 times infinity is NaN. Both passes then return False, and the caller uses PyTorch.

   This file checks the arrays and chooses the vector width. convolution_loops.h computes. */
#include "kernels.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { NO_WINNER = 4, MAX_KERNEL = 5 };

/* One call's sizes, and its arrays. The weights and their gradient may have any memory layout.
   The bias, its gradient and the input's gradient may be NULL. */
typedef struct {
    Index images, channels, height, width, filters, kernel, pad_y, pad_x;
    Index padded_height, padded_width, windows, windows_across;
    const Py_buffer *weight, *weight_gradient;
    const float *input, *bias;
    uint8_t *winners; /* for each window and filter: 0 to 3 in reading order, or NO_WINNER */
    float *pooled;    /* the output, or in the backward pass its gradient */
    float *input_gradient, *bias_gradient;
} Layer;

typedef enum { DONE, NOT_FINITE, NO_MEMORY } Outcome;
typedef Outcome Pass(const Layer *, bool backward);

#if defined(__x86_64__) && defined(__GNUC__)

static Index round_up(Index size, Index multiple) {
    return (size + multiple - 1) / multiple * multiple;
}

/* Allocate zeros that start at a cache line, with room to read a whole vector from the last. */
static void *zeros(Index bytes) {
    bytes = round_up(bytes, 64) + 64;
    void *memory = aligned_alloc(64, bytes);
    return memory ? memset(memory, 0, bytes) : NULL;
}

static inline bool all_finite(const float *values, Index count) {
    int others = 0;
    for (Index i = 0; i < count; i++) others |= !isfinite(values[i]);
    return !others;
}

/* Copy an image's planes into the middle of larger ones. */
static inline void pad(const Layer *l, const float *planes, float *padded) {
    for (Index c = 0; c < l->channels; c++)
        for (Index y = 0; y < l->height; y++, planes += l->width)
            memcpy(padded + (c * l->padded_height + y + l->pad_y) * l->padded_width + l->pad_x,
                   planes, l->width * sizeof *planes);
}

/* The backward pass works on a padded image with `depth` floats for each pixel. Copy an image's
   planes into that form, or with `back` out of it. */
static inline void interleave(const Layer *l, float *planes, float *image, Index depth, bool back) {
    for (Index y = 0; y < l->height; y++)
        for (Index c = 0; c < l->channels; c++) {
            float *row = planes + (c * l->height + y) * l->width;
            float *pixels = image + ((y + l->pad_y) * l->padded_width + l->pad_x) * depth + c;
            for (Index x = 0; x < l->width; x++)
                if (back) row[x] = pixels[x * depth];
                else pixels[x * depth] = row[x];
        }
}

/* Return the address of a weight, or of its gradient. */
static inline float *weight_at(const Py_buffer *weights, Index f, Index c, Index y, Index x) {
    const Index *bytes = weights->strides;
    char *first = weights->buf;
    return (float *)(first + f * bytes[0] + c * bytes[1] + y * bytes[2] + x * bytes[3]);
}

/* Copy filters into a form with `depth` floats for each pixel and `span` for each row, or with
   `back` out of it. */
static inline void spread_filters(const Layer *l, const Py_buffer *weights, float *spread,
                                  Index span, Index depth, bool back) {
    for (Index f = 0; f < l->filters; f++)
        for (Index y = 0; y < l->kernel; y++, spread += span)
            for (Index x = 0; x < l->kernel; x++)
                for (Index c = 0; c < l->channels; c++)
                    if (back) *weight_at(weights, f, c, y, x) = spread[x * depth + c];
                    else spread[x * depth + c] = *weight_at(weights, f, c, y, x);
}

/* Return, for each window, the offset in a padded image of the first pixel that it reads. */
static Index *window_corners(const Layer *l, Index depth) {
    Index *corners = zeros(l->windows * sizeof *corners), across = l->windows_across;
    for (Index w = 0; corners && w < l->windows; w++)
        corners[w] = 2 * (w / across * l->padded_width + w % across) * depth;
    return corners;
}

#define LANES 8
#define TILE 2
#define TARGET __attribute__((target("avx2,fma")))
#define NAME(name) name##_avx2
#include "convolution_loops.h"

#define LANES 16
#define TILE 4
#define TARGET __attribute__((target("avx512f,fma")))
#define NAME(name) name##_avx512
#include "convolution_loops.h"

/* Return the pass for vectors of `lanes` floats, or NULL if this processor has no such vectors. */
static Pass *find_pass(int lanes) {
    if (!has_avx2()) return NULL;
    if (lanes == 16 && __builtin_cpu_supports("avx512f")) return pass_avx512;
    return lanes == 8 ? pass_avx2 : NULL;
}

#else

static Pass *find_pass(int lanes) {
    return NULL;
}

#endif

/* vector_widths() returns the values of `lanes` that this processor can run, widest first. */
PyObject *vector_widths(PyObject *module, PyObject *no_arguments) {
    if (find_pass(16)) return Py_BuildValue("(ii)", 16, 8);
    return find_pass(8) ? Py_BuildValue("(i)", 8) : PyTuple_New(0);
}

enum { INPUT, WEIGHT, BIAS, WINNERS, POOLED, INPUT_GRADIENT, WEIGHT_GRADIENT, ARRAYS };

/* Fill in a layer whose padding is set, and return whether the arrays fit together. */
static bool describe(Layer *l, const Py_buffer *a, bool backward) {
    if (a[INPUT].ndim != 4 || a[WEIGHT].ndim != 4) return false;
    Index n = a[INPUT].shape[0], c = a[INPUT].shape[1], h = a[INPUT].shape[2], w = a[INPUT].shape[3];
    Index f = a[WEIGHT].shape[0], k = a[WEIGHT].shape[2], pad_y = l->pad_y, pad_x = l->pad_x;
    if ((k != 3 && k != 5) || pad_y < 0 || pad_y >= k || pad_x < 0 || pad_x >= k) return false;
    if (!a[INPUT].len || !a[WEIGHT].len) return false;
    Index down = (h + 2 * pad_y - k + 1) / 2, across = (w + 2 * pad_x - k + 1) / 2;
    *l = (Layer){
        n, c, h, w, f, k, pad_y, pad_x, h + 2 * pad_y, w + 2 * pad_x, down * across, across,
        &a[WEIGHT], &a[WEIGHT_GRADIENT], a[INPUT].buf, a[BIAS].buf, a[WINNERS].buf, a[POOLED].buf,
        a[INPUT_GRADIENT].buf, a[BIAS].buf,
    };
    return down > 0 && across > 0 && IS_ARRAY(&a[INPUT], "f", n, c, h, w) &&
           IS_ARRAY(&a[WEIGHT], "f", f, c, k, k) &&
           IS_ARRAY(&a[WINNERS], "B", n, f, down, across) &&
           IS_ARRAY(&a[POOLED], "f", n, f, down, across) &&
           (!a[BIAS].obj || IS_ARRAY(&a[BIAS], "f", f)) &&
           (!a[INPUT_GRADIENT].obj || IS_ARRAY(&a[INPUT_GRADIENT], "f", n, c, h, w)) &&
           (!backward || IS_ARRAY(&a[WEIGHT_GRADIENT], "f", f, c, k, k));
}

/* Run a pass without Python's lock, release the arrays, and return whether all was finite. */
static PyObject *run(Layer *layer, Py_buffer *arrays, int lanes, bool backward) {
    Pass *pass = find_pass(lanes);
    PyObject *result = NULL;
    if (!pass) {
        PyErr_Format(PyExc_ValueError, "There is no kernel for vectors of %d floats here.", lanes);
    } else if (!describe(layer, arrays, backward)) {
        PyErr_SetString(PyExc_ValueError, "The arrays do not fit one pooled convolution.");
    } else {
        PyThreadState *thread = PyEval_SaveThread();
        Outcome outcome = pass(layer, backward);
        PyEval_RestoreThread(thread);
        result = outcome == NO_MEMORY ? PyErr_NoMemory() : PyBool_FromLong(outcome == DONE);
    }
    for (int i = 0; i < ARRAYS; i++) PyBuffer_Release(&arrays[i]);
    return result;
}

/* pooled_convolution(lanes, padding, input, weight, bias or None, winners, pooled) writes the last
   two arrays. */
PyObject *pooled_convolution(PyObject *module, PyObject *arguments) {
    Layer layer;
    Py_buffer a[ARRAYS] = {0};
    int lanes;
    if (!PyArg_ParseTuple(arguments, "i(nn)O&O&O&O&O&", &lanes, &layer.pad_y, &layer.pad_x,
                          readable, &a[INPUT], readable_strided, &a[WEIGHT], readable, &a[BIAS],
                          writable, &a[WINNERS], writable, &a[POOLED]))
        return NULL;
    return run(&layer, a, lanes, false);
}

/* pooled_convolution_backward(lanes, padding, input, weight, winners, pooled_gradient,
   input_gradient or None, weight_gradient, bias_gradient or None) writes the last three arrays. */
PyObject *pooled_convolution_backward(PyObject *module, PyObject *arguments) {
    Layer layer;
    Py_buffer a[ARRAYS] = {0};
    int lanes;
    if (!PyArg_ParseTuple(arguments, "i(nn)O&O&O&O&O&O&O&", &lanes, &layer.pad_y, &layer.pad_x,
                          readable, &a[INPUT], readable_strided, &a[WEIGHT], readable, &a[WINNERS],
                          readable, &a[POOLED], writable, &a[INPUT_GRADIENT],
                          writable_strided, &a[WEIGHT_GRADIENT], writable, &a[BIAS]))
        return NULL;
    return run(&layer, a, lanes, true);
}
