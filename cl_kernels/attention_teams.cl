// Attention's forward pass on a GPU, with an online softmax. A work-group takes a few queries of one head.
//
// A team of items has ROWS queries. For each tile of keys its members share out first the keys, then the scores
// of each query, and then the elements of the result. The sums wait in local memory between tiles, since a Mali
// has too few registers for them. Keys that the mask hides are not read.
//
//   TEAM, ROWS   with one query, the team is the whole work-group

typedef VECTOR(float, ROWS) Rows;
enum { GROUP = 64, TEAMS = GROUP / TEAM, TILE = 64, OWN_KEYS = ROWS > 1 ? 2 : 1 };  // at a time: four would spill
#define EACH_OF_ROW(i) NO_UNROLL for (int i = row; i < TEAM; i += ROWS)
#define EACH_SCORE(key) NO_UNROLL for (int key = first_key + member / ROWS; key < end_key; key += TEAM / ROWS)
#define SCORE(key) ((__local float *)scores)[(key - first_key) * ROWS + row]
#define PLACE(key) EACH_INPUT(INPUT_ARGUMENT) &sizes, at, MIN(query, (int)sizes.queries - 1), key

__kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void attention_teams(ATTENTION_PARAMETERS MARK_PARAMETER)
{
    __local Rows all_queries[TEAMS][KEY_WIDTH], all_sums[TEAMS][VALUE_WIDTH], all_scores[TEAMS][TILE], decays[TEAMS];
    __local float shared[TEAMS][TEAM];
    __local int flags[TEAMS][TEAM];
    const int team = get_local_id(0) / TEAM, member = get_local_id(0) % TEAM, row = member % ROWS;
    __local Rows *const queries = all_queries[team], *const sums = all_sums[team], *const scores = all_scores[team];
    FIND_MATRICES;
    __local uint kept[ARRAYS];  // so that `at` takes no registers from the dot products
    if (get_local_id(0) == 0) UNROLL for (int i = 0; i < ARRAYS; i++) kept[i] = at[i];
    const int query = get_global_id(0) / TEAM * ROWS + row;

    q += at[Q] + MIN(query, (int)sizes.queries - 1) * sizes.strides[Q].query;
    NO_UNROLL for (int d = member / ROWS; d < sizes.widths[0]; d += TEAM / ROWS)
        ((__local float *)queries)[d * ROWS + row] = LOAD(FORMAT, float, 1, 1, q + d);
    NO_UNROLL for (int d = member; d < sizes.widths[1]; d += TEAM) sums[d] = 0;

    // Hidden scores count only in a row that has no others.
    float results[2];
    int seen = 0;
    NO_UNROLL for (int key = member / ROWS; key < sizes.keys && !(seen & ALIVE); key += TEAM / ROWS) {
        find_flags(PLACE(key), 0, results);
        seen |= (int)results[0];
    }
    shared[team][member] = seen;
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH_OF_ROW(i) seen |= (int)shared[team][i];
    const int always = seen & ALIVE ? 0 : VISIBLE;

    float top = -FLT_MAX, total = 0;
    NO_UNROLL for (int first_key = 0; first_key < sizes.keys; first_key += TILE) {
        int end_key = MIN(first_key + TILE, (int)sizes.keys);
        seen = always;
        EACH_SCORE(key) {
            find_flags(PLACE(key), 0, results);
            if ((seen |= (int)results[0]) & VISIBLE) break;
        }
        flags[team][member] = seen;
        barrier(CLK_LOCAL_MEM_FENCE);

        NO_UNROLL for (int i = 0; i < TEAM && !(seen & VISIBLE); i++) seen |= flags[team][i];
        if (!(seen & VISIBLE)) end_key = first_key;
        NO_UNROLL for (int own = member * OWN_KEYS; first_key + own < end_key; own += TEAM * OWN_KEYS) {
            Rows dots[OWN_KEYS];
            __global const Element *lines[OWN_KEYS];
            UNROLL for (int j = 0; j < OWN_KEYS; j++) {
                const int key = MIN(first_key + own + j, end_key - 1);
                lines[j] = ROW_OF(0, k, new_k, key), dots[j] = 0;
            }
            NO_UNROLL for (int d = 0; d < sizes.widths[0]; d += KEY_LANES) {
                UNROLL for (int j = 0; j < OWN_KEYS; j++) {
                    float keys[KEY_LANES];
                    SCATTER(float, KEY_LANES, LOAD(FORMAT, float, KEY_LANES, 1, lines[j] + d), keys, 0);
                    UNROLL for (int i = 0; i < KEY_LANES; i++) dots[j] += keys[i] * queries[d + i];
                }
            }
            UNROLL for (int j = 0; j < OWN_KEYS; j++) scores[own + j] = dots[j];
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        UNROLL for (int i = 0; i < ARRAYS; i++) at[i] = kept[i];
        const float before = top;
        EACH_SCORE(key) {
            find_scores(PLACE(key), SCORE(key), results);
            SCORE(key) = results[0], top = LARGER(results[0], top);
        }
        shared[team][member] = top;
        barrier(CLK_LOCAL_MEM_FENCE);

        if (end_key > first_key) EACH_OF_ROW(i) top = LARGER(shared[team][i], top);
        const float decay = exp(before - top);
        if (member < ROWS) ((__local float *)&decays[team])[row] = decay;
        float added = 0;
        EACH_SCORE(key) {
            const float exponential = exp(SCORE(key) - top);
            find_scores(PLACE(key), 0, results);
            SCORE(key) = exponential * results[1], added += exponential;
        }
        total = total * decay + added;
        barrier(CLK_LOCAL_MEM_FENCE);

        NO_UNROLL for (int d = member * VALUE_LANES; d < sizes.widths[1] && end_key > first_key; d += TEAM * VALUE_LANES) {
            Rows tile[VALUE_LANES];
            UNROLL for (int i = 0; i < VALUE_LANES; i++) tile[i] = 0;
            NO_UNROLL for (int key = first_key; key < end_key; key++) {
                float values[VALUE_LANES];
                SCATTER(float, VALUE_LANES, LOAD(FORMAT, float, VALUE_LANES, 1, ROW_OF(1, v, new_v, key) + d), values, 0);
                UNROLL for (int i = 0; i < VALUE_LANES; i++) tile[i] += values[i] * scores[key - first_key];
            }
            UNROLL for (int i = 0; i < VALUE_LANES; i++) sums[d + i] = sums[d + i] * decays[team] + tile[i];
        }
    }

    shared[team][member] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
    total = 0;
    EACH_OF_ROW(i) total += shared[team][i];
    total = 1 / (ZERO_IF_MASKED && total == 0 ? 1 : total);
    out += at[OUT] + query * sizes.strides[OUT].query;
    NO_UNROLL for (int d = member / ROWS; d < sizes.widths[1] && query < sizes.queries; d += TEAM / ROWS)
        STORE(OUT_FORMAT, 1, 1, ((__local float *)sums)[d * ROWS + row] * total, out + d);
    END_KERNEL;
}
