/* The loops of convolution.c, which includes this file once for each vector width.

   It defines LANES (the floats in a vector), TILE (the windows whose sums fit in the registers),
   TARGET (the instruction set) and NAME (a suffix for every name). No sum's order depends on them,
   so every width gives the same bits. */
#define Floats NAME(Floats)
#define Ints NAME(Ints)
#define AT(address) (*(Floats *)(address))
#define UNROLLED _Pragma("GCC unroll 16")
#define INLINE TARGET static inline __attribute__((always_inline))

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

/* Compute up to TILE windows from `first` on, for up to LANES filters, one filter in each lane.

   `packed` holds those filters' biases, and then their weights for each of the `taps` (the offsets
   of the values that a filter reads). Return a vector that has a NaN if a sum is not finite. */
INLINE Floats NAME(pool_tile)(const Layer *l, const float *image, const Index *corners, Index first,
                              const Index *taps, const Floats *packed, Index filters, Index out) {
    Index right = l->channels, below = l->padded_width * right, windows = l->windows;
    Index tap_count = l->channels * l->kernel * l->kernel, corner[TILE];
    Floats sums[TILE][4], check = {0};
    UNROLLED for (int w = 0; w < TILE; w++) {
        corner[w] = corners[first + w < windows ? first + w : first];
        UNROLLED for (int i = 0; i < 4; i++) sums[w][i] = packed[0];
    }
    for (Index t = 0; t < tap_count; t++) {
        const float *tap = image + taps[t];
        const float *pixels[4] = {tap, tap + right, tap + below, tap + below + right};
        UNROLLED for (int w = 0; w < TILE; w++)
            UNROLLED for (int i = 0; i < 4; i++) sums[w][i] += packed[1 + t] * pixels[i][corner[w]];
    }
    float *pooled = l->pooled + out + first;
    uint8_t *winners = l->winners + out + first;
    UNROLLED for (int w = 0; w < TILE; w++) {
        Floats best = {0}; /* the ReLU: a winner has to exceed 0 */
        Ints winner = (Ints){0} + NO_WINNER;
        UNROLLED for (int i = 0; i < 4; i++) {
            Ints wins = sums[w][i] > best; /* in a tie the first stays, as in PyTorch */
            best = (Floats)((wins & (Ints)sums[w][i]) | (~wins & (Ints)best));
            winner = (wins & i) | (~wins & winner);
            check += sums[w][i] * 0;
        }
        for (Index f = 0; f < filters && first + w < windows; f++) {
            pooled[f * windows + w] = best[f];
            winners[f * windows + w] = winner[f];
        }
    }
    return check;
}

TARGET static Outcome NAME(forward)(const Layer *l) {
    Index k = l->kernel, tap_count = l->channels * k * k, block = 1 + tap_count;
    Index values = l->channels * l->height * l->width;
    if (!all_finite(l->input, l->images * values)) return NOT_FINITE;
    Floats *packed = zeros(round_up(l->filters, LANES) * block * sizeof(float)), check = {0};
    float *image = zeros(l->padded_height * l->padded_width * l->channels * sizeof *image);
    Index *taps = zeros(tap_count * sizeof *taps), *corners = window_corners(l, l->channels);
    Outcome outcome = NO_MEMORY;
    if (!packed || !image || !taps || !corners) goto end;

    for (Index y = 0, t = 0; y < k; y++)
        for (Index i = 0; i < k * l->channels; i++) taps[t++] = y * l->padded_width * l->channels + i;
    for (Index f = 0; f < l->filters; f++) {
        float *lane = (float *)(packed + f / LANES * block) + f % LANES;
        lane[0] = l->bias ? l->bias[f] : 0;
        for (Index t = 0; t < tap_count; t++) lane[(1 + t) * LANES] = l->weight[f * tap_count + t];
    }
    for (Index n = 0; n < l->images; n++) {
        interleave(l, (float *)l->input + n * values, image, l->channels, false);
        for (Index first = 0; first < l->windows; first += TILE)
            for (Index f = 0; f < l->filters; f += LANES)
                check += NAME(pool_tile)(l, image, corners, first, taps, packed + f / LANES * block,
                                         Py_MIN(LANES, l->filters - f),
                                         (n * l->filters + f) * l->windows);
    }
    outcome = all_finite((float *)&check, LANES) ? DONE : NOT_FINITE;
end:
    free(packed), free(image), free(taps), free(corners);
    return outcome;
}

/* Add to a filter's gradient the patches of `image` at the `count` winners, each times its `scale`.
   A patch has `k` rows, `below` floats apart. The filter's rows are `span` floats apart. */
INLINE void NAME(gather)(int k, float *filter, Index span, const float *image, Index below,
                         Index count, const Index *starts, const float *scales) {
    for (Index x = 0; x < span; x += LANES) {
        Floats sums[MAX_KERNEL];
        UNROLLED for (int y = 0; y < k; y++) sums[y] = AT(filter + y * span + x);
        for (Index i = 0; i < count; i++)
            UNROLLED for (int y = 0; y < k; y++)
                sums[y] += scales[i] * AT(image + y * below + x + starts[i]);
        UNROLLED for (int y = 0; y < k; y++) AT(filter + y * span + x) = sums[y];
    }
}

/* The reverse of `gather`: add the filter, times each winner's scale, to that patch of `image`. */
INLINE void NAME(scatter)(int k, const float *filter, Index span, float *image, Index below,
                          Index count, const Index *starts, const float *scales) {
    for (Index x = 0; x < span; x += LANES) {
        Floats rows[MAX_KERNEL];
        UNROLLED for (int y = 0; y < k; y++) rows[y] = AT(filter + y * span + x);
        for (Index i = 0; i < count; i++) {
            float *patch = image + x + starts[i], scale = scales[i];
            UNROLLED for (int y = 0; y < k; y++) AT(patch + y * below) += scale * rows[y];
        }
    }
}

/* The backward pass for a kernel size `k` that is a constant, so that the loops over it unroll. */
INLINE Outcome NAME(backward_for)(int k, const Layer *l) {
    enum { BAND = 256 }; /* the windows taken at a time, so that their pixels stay in the cache */
    if (!all_finite(l->pooled, l->images * l->filters * l->windows)) return NOT_FINITE;
    /* Stores that overlap in part stall the processor, so `scatter` gets whole vectors a pixel. */
    Index depth = l->input_gradient ? round_up(l->channels, LANES) : l->channels;
    Index span = round_up(k * depth, LANES), below = l->padded_width * depth;
    Index values = l->channels * l->height * l->width, per_filter = k * span;
    Index image_bytes = l->padded_height * below * sizeof(float);
    Index within[8] = {0, depth, below, below + depth}, *corners = window_corners(l, depth);
    float *image = zeros(image_bytes), *image_gradient = zeros(image_bytes);
    float *filters = zeros(l->filters * per_filter * sizeof(float));
    float *gradients = zeros(l->filters * per_filter * sizeof(float));
    double *bias_gradients = zeros(l->filters * sizeof(double));
    Outcome outcome = NO_MEMORY;
    if (!corners || !image || !image_gradient || !filters || !gradients || !bias_gradients) goto end;

    if (l->input_gradient) spread_filters(l, (float *)l->weight, filters, span, depth, false);
    for (Index n = 0; n < l->images; n++) {
        interleave(l, (float *)l->input + n * values, image, depth, false);
        for (Index first = 0; first < l->windows; first += BAND)
            for (Index f = 0; f < l->filters; f++) {
                Index out = (n * l->filters + f) * l->windows, count = 0, starts[BAND];
                float scales[BAND], total = 0;
                for (Index w = first; w < Py_MIN(first + BAND, l->windows); w++) {
                    int winner = l->winners[out + w];
                    starts[count] = corners[w] + within[winner % 8];
                    scales[count] = l->pooled[out + w];
                    count += winner != NO_WINNER; /* an `if` would often be mispredicted */
                }
                for (Index i = 0; i < count; i++) total += scales[i];
                bias_gradients[f] += total;
                NAME(gather)(k, gradients + f * per_filter, span, image, below, count, starts,
                             scales);
                if (l->input_gradient)
                    NAME(scatter)(k, filters + f * per_filter, span, image_gradient, below, count,
                                  starts, scales);
            }
        if (l->input_gradient) {
            interleave(l, l->input_gradient + n * values, image_gradient, depth, true);
            memset(image_gradient, 0, image_bytes);
        }
    }
    spread_filters(l, l->weight_gradient, gradients, span, depth, true);
    for (Index f = 0; l->bias_gradient && f < l->filters; f++)
        l->bias_gradient[f] = bias_gradients[f];
    outcome = DONE;
end:
    free(corners), free(image), free(image_gradient), free(filters), free(gradients);
    free(bias_gradients);
    return outcome;
}

TARGET static Outcome NAME(backward)(const Layer *l) {
    return l->kernel == 3 ? NAME(backward_for)(3, l) : NAME(backward_for)(5, l);
}

#undef LANES
#undef TILE
#undef TARGET
#undef NAME
