/* The loops of convolution.c, which includes this file once for each vector width.

   It defines LANES (the floats in a vector), TILE (the windows whose sums fit in the registers),
   TARGET (the instruction set) and NAME (a suffix for every name). No sum's order depends on them,
   so every width gives the same bits. */
#define Floats NAME(Floats)
#define Ints NAME(Ints)
#define AT(address) (*(Floats *)(address))
#define INLINE TARGET static inline __attribute__((always_inline))

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

/* Compute up to TILE windows from `first` on, for up to LANES filters, one filter in each lane.

   `packed` holds those filters' biases, and then their weights. `out` is the index of the first
   filter's first window in the output. Return a vector that has a NaN if a sum is not finite. */
INLINE Floats NAME(pool_tile)(int k, const Layer *l, const float *planes, const Index *corners,
                              Index first, const Floats *packed, Index filters, Index out) {
    Index below = l->padded_width, windows = l->windows, corner[TILE];
    Floats sums[TILE][4], check = {0};
    UNROLLED for (int w = 0; w < TILE; w++) {
        corner[w] = corners[first + w < windows ? first + w : first];
        UNROLLED for (int i = 0; i < 4; i++) sums[w][i] = packed[0];
    }
    for (Index c = 0; c < l->channels; c++)
        for (Index y = 0; y < k; y++) {
            const Floats *weights = packed + 1 + (c * k + y) * k;
            const float *row = planes + (c * l->padded_height + y) * below;
            /* In this order, each pixel is loaded once for the two sums that it belongs to. */
            UNROLLED for (int w = 0; w < TILE; w++)
                UNROLLED for (int i = 0; i < 4; i += 2) {
                    const float *pixels = row + corner[w] + i / 2 * below;
                    UNROLLED for (int x = 0; x < k; x++) {
                        sums[w][i] += weights[x] * pixels[x];
                        sums[w][i + 1] += weights[x] * pixels[x + 1];
                    }
                }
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

INLINE Outcome NAME(forward)(int k, const Layer *l) {
    Index per_block = 1 + l->channels * k * k, values = l->channels * l->height * l->width;
    if (!all_finite(l->input, l->images * values)) return NOT_FINITE;
    Floats *packed = zeros(round_up(l->filters, LANES) * per_block * sizeof(float)), check = {0};
    float *planes = zeros(l->channels * l->padded_height * l->padded_width * sizeof *planes);
    Index *corners = window_corners(l, 1);
    Outcome outcome = NO_MEMORY;
    if (!packed || !planes || !corners) goto end;

    for (Index f = 0; f < l->filters; f++) {
        float *lane = (float *)(packed + f / LANES * per_block) + f % LANES;
        lane[0] = l->bias ? l->bias[f] : 0;
        for (Index c = 0; c < l->channels; c++)
            for (Index y = 0; y < k; y++)
                for (Index x = 0; x < k; x++) *(lane += LANES) = *weight_at(l->weight, f, c, y, x);
    }
    for (Index n = 0; n < l->images; n++) {
        pad(l, l->input + n * values, planes);
        for (Index f = 0; f < l->filters; f += LANES)
            for (Index first = 0; first < l->windows; first += TILE)
                check += NAME(pool_tile)(k, l, planes, corners, first, packed + f / LANES * per_block,
                                         Py_MIN(LANES, l->filters - f),
                                         (n * l->filters + f) * l->windows);
    }
    outcome = all_finite((float *)&check, LANES) ? DONE : NOT_FINITE;
end:
    free(packed), free(planes), free(corners);
    return outcome;
}

/* Pass the gradients of one filter's `count` winners back. Winner `i` read the patch at `starts[i]`,
   and has the gradient `scales[i]`. A patch's rows are `below` floats apart, and a filter's `span`.
   Return the bias's gradient, which costs nothing to sum alongside. */
INLINE float NAME(pass_back)(int k, Index count, const Index *starts, const float *scales,
                             const float *image, float *image_gradient, Index below,
                             const float *filter, float *filter_gradient, Index span) {
    float total = 0;
    for (Index x = 0; x < span; x += LANES) {
        Floats weights[MAX_KERNEL], sums[MAX_KERNEL];
        total = 0;
        UNROLLED for (int y = 0; y < k; y++) {
            weights[y] = AT(filter + y * span + x);
            sums[y] = AT(filter_gradient + y * span + x);
        }
        for (Index i = 0; i < count; i++) {
            Index start = starts[i] + x;
            float scale = scales[i];
            total += scale;
            UNROLLED for (int y = 0; y < k; y++) {
                sums[y] += scale * AT(image + start + y * below);
                if (image_gradient) AT(image_gradient + start + y * below) += scale * weights[y];
            }
        }
        UNROLLED for (int y = 0; y < k; y++) AT(filter_gradient + y * span + x) = sums[y];
    }
    return total;
}

INLINE Outcome NAME(backward)(int k, const Layer *l) {
    enum { BAND = 256 }; /* the windows taken at a time, so that their pixels stay in the cache */
    if (!all_finite(l->pooled, l->images * l->filters * l->windows)) return NOT_FINITE;
    /* Stores that overlap in part stall the processor, so a pixel of the gradient is whole vectors. */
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

    if (l->input_gradient) spread_filters(l, l->weight, filters, span, depth, false);
    for (Index n = 0; n < l->images; n++) {
        if (depth == 1) pad(l, l->input + n * values, image);
        else interleave(l, (float *)l->input + n * values, image, depth, false);
        for (Index first = 0; first < l->windows; first += BAND)
            for (Index f = 0; f < l->filters; f++) {
                Index out = (n * l->filters + f) * l->windows, count = 0, starts[BAND];
                float scales[BAND];
                for (Index w = first; w < Py_MIN(first + BAND, l->windows); w++) {
                    int winner = l->winners[out + w];
                    starts[count] = corners[w] + within[winner % 8];
                    scales[count] = l->pooled[out + w];
                    count += winner != NO_WINNER; /* an `if` would often be mispredicted */
                }
                bias_gradients[f] += NAME(pass_back)(
                    k, count, starts, scales, image, l->input_gradient ? image_gradient : NULL,
                    below, filters + f * per_filter, gradients + f * per_filter, span);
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

/* Run a pass with the kernel size `k` as a constant, so that the loops over it unroll. */
TARGET static Outcome NAME(pass)(const Layer *l, bool backward) {
    if (backward) return l->kernel == 3 ? NAME(backward)(3, l) : NAME(backward)(5, l);
    return l->kernel == 3 ? NAME(forward)(3, l) : NAME(forward)(5, l);
}

#undef LANES
#undef TILE
#undef TARGET
#undef NAME
