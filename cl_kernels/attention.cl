// Attention's forward pass on a CPU, with an online softmax. A work item takes a few queries of one head.
//
// With many queries, a vector holds neighbouring queries, and elements of k and v are broadcast. With few, an
// item has one query, and a vector holds neighbouring keys. Keys that the mask hides are not read.
//
//   ACROSS_QUERIES       1 for the first way

enum { TILE = 32 };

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

__kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void attention(ATTENTION_PARAMETERS MARK_PARAMETER)
{
    FIND_MATRICES;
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
