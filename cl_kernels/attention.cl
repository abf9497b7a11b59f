// Attention's forward pass on a CPU, with an online softmax. A work item takes a few queries of one head.
//
// With many queries, a vector holds neighbouring queries, and elements of k and v are broadcast. With few, an
// item has one query, and a vector holds neighbouring keys. Keys that the mask hides are not read.
//
//   ACROSS_QUERIES       1 for the first way
//   LANES                in a vector of scores
//   KEY_WIDTH, KEY_LANES the width of q and k, and the lanes of a vector along it. Likewise VALUE_ for v
//   FORMAT, OUT_FORMAT   of q, k and v, and of the result
//   BATCH_AXES, INPUTS   how many there are
//   EACH_INPUT(DO)       DO(index, format, int or float, 1 if it differs between a vector's lanes) for each
//   SCORES, FLAGS        statements that set `results` from `accumulator`, `query`, `key` and `input0` and so on:
//                        to the score and its weight, and to the flags of _core/masks.py
//   ZERO_IF_MASKED       1: a row with no score gives zeros

typedef STORED(FORMAT) Element;
typedef VECTOR(float, LANES) Floats;
typedef VECTOR(int, LANES) Ints;

enum { Q, K, V, NEW_K, NEW_V, OUT, FIRST_INPUT, ARRAYS = FIRST_INPUT + INPUTS };
enum { VISIBLE = 1, ALIVE = 4, TILE = 32 };

// A cache is read as it was before its update: `fresh` rows from starts[0] on in k, and from starts[1] on in v,
// lie in arrays of their own.
typedef struct {
    uint queries, keys, fresh[2], batch[BATCH_AXES];
    struct { uint offset, query, key, batch[BATCH_AXES]; } strides[ARRAYS];
} Sizes;

#define INPUT_PARAMETER(i, format, type, differs) __global const STORED(format) *in##i,
#define INPUT_ARGUMENT(i, format, type, differs) in##i,
#define LOAD_INPUT(i, format, type, differs) \
    in##i += at[FIRST_INPUT + i]; \
    type lanes##i[LANES]; \
    UNROLL for (int lane = 0; lane < (differs ? LANES : 1); lane++) \
        lanes##i[lane] = LOAD(format, type, 1, 0, in##i + queries[lane] * sizes->strides[FIRST_INPUT + i].query \
                                                  + keys[lane] * sizes->strides[FIRST_INPUT + i].key); \
    const VECTOR(type, LANES) input##i = differs ? GATHER(type, LANES, lanes##i, 0) : (VECTOR(type, LANES))lanes##i[0];

#define DEFINE_PROGRAM(name, statements) \
    INLINE void name(EACH_INPUT(INPUT_PARAMETER) const Sizes *sizes, const size_t at[ARRAYS], const Ints query, \
                     const Ints key, const Floats accumulator, Floats results[2]) \
    { \
        int queries[LANES], keys[LANES]; \
        SCATTER(int, LANES, query, queries, 0); \
        SCATTER(int, LANES, key, keys, 0); \
        EACH_INPUT(LOAD_INPUT) \
        statements \
    }
DEFINE_PROGRAM(find_scores, SCORES)
DEFINE_PROGRAM(find_flags, FLAGS)

#define LARGER(a, b) ((a) > (b) ? (a) : (b))
#define DEFINE_FOLD(name, type, lanes, step) \
    INLINE type name(const VECTOR(type, lanes) x) \
    { \
        type parts[lanes]; \
        SCATTER(type, lanes, x, parts, 0); \
        UNROLL for (int apart = lanes / 2; apart > 0; apart /= 2) \
            UNROLL for (int i = 0; i < apart; i++) parts[i] = step(parts[i], parts[i + apart]); \
        return parts[0]; \
    }
#define PLUS(a, b) ((a) + (b))
#define EITHER(a, b) ((a) | (b))
#define BOTH(a, b) ((a) & (b))
DEFINE_FOLD(of_any_lane, int, LANES, EITHER)
DEFINE_FOLD(of_all_lanes, int, LANES, BOTH)
DEFINE_FOLD(largest, float, LANES, LARGER)
DEFINE_FOLD(sum_of_scores, float, LANES, PLUS)
DEFINE_FOLD(sum_along_key, float, KEY_LANES, PLUS)

#if ACROSS_QUERIES
#define ROWS 2             // vectors of queries
#define STEPS TILE         // of keys in a tile
#define AT_ONCE (LANES == 8 ? 4 : 8)  // keys, or elements of the result, whose sums are in registers
#define QUERY_OF(row) MIN(first_query + row * LANES + numbers, last_query)
#define KEY_OF(step) (Ints)(first_key + step)
#else
#define ROWS 1
#define STEPS (TILE / LANES)
#define QUERY_OF(row) (Ints)first_query
#define KEY_OF(step) (first_key + step * LANES + numbers)
#endif
#define EACH_ROW(row) UNROLL for (int row = 0; row < ROWS; row++)
#define EACH_PART(d, SIDE) UNROLL for (int d = 0; d < SIDE##_WIDTH / SIDE##_LANES; d++)
#define PART(SIDE, p, d) LOAD(FORMAT, float, SIDE##_LANES, 0, (p) + (d) * SIDE##_LANES)
#define ROW_OF(side, old, new, j) \
    ((uint)(j - starts[side]) < sizes.fresh[side] \
        ? new + at[NEW_K + side] + (size_t)(j - starts[side]) * sizes.strides[NEW_K + side].key \
        : old + at[K + side] + (size_t)(j) * sizes.strides[K + side].key)

__kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void attention(__global const Element *q, __global const Element *k, __global const Element *v,
               __global const Element *new_k, __global const Element *new_v, __global STORED(OUT_FORMAT) *out,
               EACH_INPUT(INPUT_PARAMETER) __global const int *given_starts, const Sizes sizes MARK_PARAMETER)
{
    size_t at[ARRAYS];
    UNROLL for (int i = 0; i < ARRAYS; i++) at[i] = sizes.strides[i].offset;
    uint z = get_global_id(1);
    UNROLL for (int axis = BATCH_AXES - 1; axis >= 0; z /= sizes.batch[axis--])
        UNROLL for (int i = 0; i < ARRAYS; i++) at[i] += (size_t)(z % sizes.batch[axis]) * sizes.strides[i].batch[axis];
    const int starts[2] = {sizes.fresh[0] ? given_starts[0] : 0, sizes.fresh[1] ? given_starts[1] : 0};
    const int first_query = get_global_id(0) * (ACROSS_QUERIES ? ROWS * LANES : 1);
    const Ints last_query = sizes.queries - 1, last_key = sizes.keys - 1;
    int counting[LANES];
    UNROLL for (int i = 0; i < LANES; i++) counting[i] = i;
    const Ints numbers = GATHER(int, LANES, counting, 0);

#if ACROSS_QUERIES
    const int rows = MIN((int)sizes.queries - first_query, ROWS * LANES);
    Floats queries[KEY_WIDTH][ROWS], sums[VALUE_WIDTH + AT_ONCE][ROWS];
    NO_UNROLL for (int i = 0; i < ROWS * LANES; i++) {
        __global const Element *row = q + at[Q] + (size_t)(first_query + MIN(i, rows - 1)) * sizes.strides[Q].query;
        NO_UNROLL for (int d = 0; d < KEY_WIDTH; d++) ((float *)queries[d])[i] = LOAD(FORMAT, float, 1, 0, row + d);
    }
#else
    VECTOR(float, KEY_LANES) query[KEY_WIDTH / KEY_LANES];
    VECTOR(float, VALUE_LANES) sums[VALUE_WIDTH / VALUE_LANES];
    EACH_PART(d, KEY) query[d] = PART(KEY, q + at[Q] + (size_t)first_query * sizes.strides[Q].query, d);
#endif

    // Hidden scores count only in a row that has no others. Then all is done again, with no tile left out.
    Floats top[ROWS], total[ROWS];
    NO_UNROLL for (int skips = 1; skips >= 0; skips--) {
        Ints seen[ROWS];
        EACH_ROW(row) top[row] = -FLT_MAX, total[row] = 0, seen[row] = 0;
        NO_UNROLL for (int i = 0; i < sizeof(sums) / sizeof(float); i++) ((float *)sums)[i] = 0;

        NO_UNROLL for (int first_key = 0; first_key < sizes.keys; first_key += TILE) {
            const int count = MIN((int)sizes.keys - first_key, TILE);
            Floats scores[STEPS][ROWS], weights[STEPS][ROWS], results[2];
            Ints flags = 0;
            NO_UNROLL for (int step = 0; step < STEPS; step++) EACH_ROW(row) {
                find_flags(EACH_INPUT(INPUT_ARGUMENT) &sizes, at, QUERY_OF(row), MIN(KEY_OF(step), last_key), 0, results);
                seen[row] |= CONVERT(int, LANES, results[0]);
                flags |= CONVERT(int, LANES, results[0]);
            }
            if (skips && !(of_any_lane(flags) & VISIBLE)) continue;

#if ACROSS_QUERIES
            VECTOR(float, KEY_LANES) keys[TILE][KEY_WIDTH / KEY_LANES];
            VECTOR(float, VALUE_LANES) values[TILE][(VALUE_WIDTH + AT_ONCE - 1) / VALUE_LANES + 1];
            NO_UNROLL for (int j = 0; j < TILE; j++) {
                const int key = first_key + MIN(j, count - 1);
                EACH_PART(d, KEY) keys[j][d] = PART(KEY, ROW_OF(0, k, new_k, key), d);
                EACH_PART(d, VALUE) values[j][d] = PART(VALUE, ROW_OF(1, v, new_v, key), d);
                UNROLL for (int d = VALUE_WIDTH; d % AT_ONCE; d++) ((float *)values[j])[d] = 0;
            }
            NO_UNROLL for (int j = 0; j < TILE; j += AT_ONCE) {
                Floats tile[AT_ONCE][ROWS];
                UNROLL for (int i = 0; i < AT_ONCE; i++) EACH_ROW(row) tile[i][row] = 0;
                NO_UNROLL for (int d = 0; d < KEY_WIDTH; d++)
                    UNROLL for (int i = 0; i < AT_ONCE; i++) EACH_ROW(row) tile[i][row] += ((float *)keys[j + i])[d] * queries[d][row];
                UNROLL for (int i = 0; i < AT_ONCE; i++) EACH_ROW(row) scores[j + i][row] = tile[i][row];
            }
#else
            NO_UNROLL for (int j = 0; j < TILE; j++) {
                const int key = first_key + MIN(j, count - 1);
                VECTOR(float, KEY_LANES) dot = 0;
                EACH_PART(d, KEY) dot += query[d] * PART(KEY, ROW_OF(0, k, new_k, key), d);
                EACH_PART(d, VALUE) REQUEST_LINE(ROW_OF(1, v, new_v, key) + d * VALUE_LANES);
                ((float *)scores)[j] = sum_along_key(dot);
            }
#endif

            Floats decay[ROWS], before[ROWS], added[ROWS];
            EACH_ROW(row) before[row] = top[row], added[row] = 0;
            NO_UNROLL for (int step = 0; step < STEPS; step++) EACH_ROW(row) {
                find_scores(EACH_INPUT(INPUT_ARGUMENT) &sizes, at, QUERY_OF(row), MIN(KEY_OF(step), last_key), scores[step][row], results);
                scores[step][row] = KEY_OF(step) > last_key ? (Floats)-INFINITY : results[0];
                weights[step][row] = results[1];
                top[row] = LARGER(scores[step][row], top[row]);
            }
            if (!ACROSS_QUERIES) top[0] = largest(top[0]);
            NO_UNROLL for (int step = 0; step < STEPS; step++) EACH_ROW(row) {
                const Floats exponential = exp(scores[step][row] - top[row]);
                added[row] += exponential;
                scores[step][row] = exponential * weights[step][row];
            }
            EACH_ROW(row) decay[row] = exp(before[row] - top[row]), total[row] = total[row] * decay[row] + added[row];

#if ACROSS_QUERIES
            NO_UNROLL for (int d = 0; d < VALUE_WIDTH; d += AT_ONCE) {
                Floats tile[AT_ONCE][ROWS];
                UNROLL for (int i = 0; i < AT_ONCE; i++) EACH_ROW(row) tile[i][row] = 0;
                NO_UNROLL for (int j = 0; j < count; j++)
                    UNROLL for (int i = 0; i < AT_ONCE; i++) EACH_ROW(row) tile[i][row] += ((float *)values[j])[d + i] * scores[j][row];
                UNROLL for (int i = 0; i < AT_ONCE; i++) EACH_ROW(row) sums[d + i][row] = sums[d + i][row] * decay[row] + tile[i][row];
            }
#else
            VECTOR(float, VALUE_LANES) tile[VALUE_WIDTH / VALUE_LANES];
            EACH_PART(d, VALUE) tile[d] = 0;
            NO_UNROLL for (int j = 0; j < count; j++) {
                const int key = first_key + j, next = MIN(key + TILE, (int)sizes.keys - 1);
                EACH_PART(d, VALUE) tile[d] += ((float *)scores)[j] * PART(VALUE, ROW_OF(1, v, new_v, key), d);
                EACH_PART(d, KEY) REQUEST_LINE(ROW_OF(0, k, new_k, next) + d * KEY_LANES);
            }
            EACH_PART(d, VALUE) sums[d] = sums[d] * decay[0].s0 + tile[d];
#endif
        }
        if ((ACROSS_QUERIES ? of_all_lanes(seen[0] & seen[ROWS - 1]) : of_any_lane(seen[0])) & ALIVE) break;
    }

    if (!ACROSS_QUERIES) total[0] = sum_of_scores(total[0]);
    EACH_ROW(row) total[row] = 1 / (ZERO_IF_MASKED ? total[row] == 0 ? (Floats)1 : total[row] : total[row]);
    out += at[OUT] + (size_t)first_query * sizes.strides[OUT].query;
#if ACROSS_QUERIES
    NO_UNROLL for (int i = 0; i < rows; i++, out += sizes.strides[OUT].query) {
        NO_UNROLL for (int d = 0; d < VALUE_WIDTH; d++) STORE(OUT_FORMAT, 1, 0, ((float *)sums[d])[i] * ((float *)total)[i], out + d);
    }
#else
    EACH_PART(d, VALUE) STORE(OUT_FORMAT, VALUE_LANES, 0, sums[d] * total[0].s0, out + d * VALUE_LANES);
#endif
    END_KERNEL;
}
