// What the kernels for attention on a CPU share: an online softmax over tiles of keys.
//
//   ACROSS_QUERIES   1: a vector holds neighbouring queries. 0: it holds neighbouring keys

enum { TILE = 32, STEPS = ACROSS_QUERIES ? TILE : TILE / LANES };

#define DEFINE_FOLD(name, type, step) \
    INLINE type name(const VECTOR(type, LANES) x) \
    { \
        type parts[LANES]; \
        SCATTER(type, LANES, x, parts, 0); \
        UNROLL for (int apart = LANES / 2; apart > 0; apart /= 2) \
            UNROLL for (int i = 0; i < apart; i++) parts[i] = step(parts[i], parts[i + apart]); \
        return parts[0]; \
    }
#define PLUS(a, b) ((a) + (b))
#define EITHER(a, b) ((a) | (b))
#define BOTH(a, b) ((a) & (b))
DEFINE_FOLD(of_any_lane, int, EITHER)
DEFINE_FOLD(of_all_lanes, int, BOTH)
DEFINE_FOLD(largest, float, LARGER)
DEFINE_FOLD(sum_of_lanes, float, PLUS)

#define EACH_PART(d, SIDE) UNROLL for (int d = 0; d < SIDE##_WIDTH / SIDE##_LANES; d++)
#define PART(SIDE, p, d) LOAD(FORMAT, float, SIDE##_LANES, 0, (p) + (d) * SIDE##_LANES)

INLINE Ints counting_from(const int first)
{
    int numbers[LANES];
    UNROLL for (int i = 0; i < LANES; i++) numbers[i] = i;
    return first + GATHER(int, LANES, numbers, 0);
}

#define TILE_PARAMETERS \
    EACH_INPUT(INPUT_PARAMETER) const Sizes *sizes, const uint at[ARRAYS], const Ints query, const int first_key
#define KEY_OF(step) (ACROSS_QUERIES ? (Ints)(first_key + step) : counting_from(first_key + step * LANES))
#define PLACE_OF(step) EACH_INPUT(INPUT_ARGUMENT) sizes, at, query, MIN(KEY_OF(step), (Ints)(sizes->keys - 1))

INLINE Ints flags_of_tile(TILE_PARAMETERS)
{
    Floats results[2];
    Ints flags = 0;
    NO_UNROLL for (int step = 0; step < STEPS; step++) {
        find_flags(PLACE_OF(step), 0, results);
        flags |= CONVERT(int, LANES, results[0]);
    }
    return flags;
}

// Makes a tile's products into the factors of its values. Returns the factor of the earlier sums.
INLINE Floats add_tile(TILE_PARAMETERS, Floats scores[STEPS], Floats *top, Floats *total)
{
    Floats weights[STEPS], results[2], next = *top, added = 0;
    NO_UNROLL for (int step = 0; step < STEPS; step++) {
        find_scores(PLACE_OF(step), scores[step], results);
        scores[step] = KEY_OF(step) >= (int)sizes->keys ? (Floats)-INFINITY : results[0];
        weights[step] = results[1];
        next = LARGER(scores[step], next);
    }
    if (!ACROSS_QUERIES) next = largest(next);
    NO_UNROLL for (int step = 0; step < STEPS; step++) {
        const Floats exponential = EXP(scores[step] - next);
        added += exponential;
        scores[step] = exponential * weights[step];
    }
    const Floats decay = EXP(*top - next);
    *top = next, *total = *total * decay + added;
    return decay;
}

INLINE Floats inverse_of(const Floats total) { return 1 / (ZERO_IF_MASKED ? total == 0 ? (Floats)1 : total : total); }
