// Attention's forward pass for a few queries, on a CPU. A row is one query of one head. A work item's rows take
// each tile of keys in turn, so it reads a cache once and in order. Keys that the mask hides are not read.
//
// Items may also share out the tiles. They then store their states, which a launch with `merges` set adds up.
//
//   MOST_ROWS   of an item

typedef VECTOR(float, KEY_LANES) KeyPart;
typedef VECTOR(float, VALUE_LANES) ValuePart;
enum { TOP = VALUE_WIDTH, TOTAL, SEEN, STATE };  // a stored state starts with the sums

#define EACH_ROW(row) NO_UNROLL for (int row = 0; row < rows; row++)
#define TILE_OF(row) EACH_INPUT(INPUT_ARGUMENT) &sizes, places[row], query_numbers[row], first_key

// Sets `lines` to where a row's keys or values lie, unless it shares them with the row before.
#define FIND_LINES(side, old, new) \
    const uint *const at = places[row]; \
    if (row == 0 || at[K + side] != places[row - 1][K + side] || at[NEW_K + side] != places[row - 1][NEW_K + side]) \
        NO_UNROLL for (int j = 0; j < TILE; j++) lines[j] = ROW_OF(side, old, new, first_key + MIN(j, count - 1))

// Asks for one head's key or value of the tile at `start`. Over all rows and turns, they come in the order of the keys.
#define REQUEST(side, array, start, width, turn) \
    UNROLL for (int d = 0; d < width; d += 64 / sizeof(Element)) \
        REQUEST_LINE(array + (size_t)(start) * sizes.strides[K + side].key + turns[row * TILE + turn][side] + d)

// The flags of a tile's scores, of which `seen` gets each row's own.
INLINE int flags_of_rows(EACH_INPUT(INPUT_PARAMETER) const Sizes *sizes, const uint places[][ARRAYS], const int query_numbers[],
                         const bool has_own_mask[], const int rows, const int first_key, int seen[])
{
    int flags = 0, own = 0;
    EACH_ROW(row) {
        if (has_own_mask[row]) own = of_any_lane(flags_of_tile(EACH_INPUT(INPUT_ARGUMENT) sizes, places[row], query_numbers[row], first_key));
        seen[row] |= own, flags |= own;
    }
    return flags;
}
#define IS_HIDDEN(tile) \
    (skips && !(VISIBLE & flags_of_rows(EACH_INPUT(INPUT_ARGUMENT) &sizes, places, query_numbers, has_own_mask, rows, (tile) * TILE, seen)))

__kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void attention_few(__global float *states, ATTENTION_PARAMETERS MARK_PARAMETER)
{
    FIND_STARTS;
    const int first_row = get_global_id(1) * sizes.item_rows, rows = MIN(sizes.rows - first_row, sizes.item_rows);
    const int split = get_global_id(0), splits = get_global_size(0);
    states = states ? states + (size_t)first_row * sizes.splits * STATE : 0;

    uint places[MOST_ROWS][ARRAYS];
    int query_numbers[MOST_ROWS];
    bool has_own_mask[MOST_ROWS];
    KeyPart queries[MOST_ROWS][KEY_WIDTH / KEY_LANES];
    EACH_ROW(row) {
        find_head(&sizes, (first_row + row) / sizes.queries, places[row]);
        query_numbers[row] = (first_row + row) % sizes.queries;
        EACH_PART(d, KEY) queries[row][d] = PART(KEY, q + places[row][Q] + query_numbers[row] * sizes.strides[Q].query, d);
        has_own_mask[row] = row == 0 || query_numbers[row] != query_numbers[row - 1];
        UNROLL for (int i = FIRST_INPUT; i < ARRAYS; i++) has_own_mask[row] |= row && places[row][i] != places[row - 1][i];
    }

    uint turns[MOST_ROWS * TILE][2];
    NO_UNROLL for (int j = 0; j < TILE && !sizes.merges; j++) EACH_ROW(row)
        UNROLL for (int side = 0; side < 2; side++) turns[j * rows + row][side] = places[row][K + side] + j * sizes.strides[K + side].key;

    // Hidden scores count only in a row that has no others. Then all is done again, with no tile left out.
    ValuePart sums[MOST_ROWS][VALUE_WIDTH / VALUE_LANES];
    Floats top[MOST_ROWS], total[MOST_ROWS];
    int seen[MOST_ROWS];
    NO_UNROLL for (int skips = 1; skips >= 0; skips--) {
        EACH_ROW(row) {
            top[row] = -FLT_MAX, total[row] = 0, seen[row] = 0;
            EACH_PART(d, VALUE) sums[row][d] = 0;
        }
        const bool merges = skips && sizes.merges;
        NO_UNROLL for (int i = 0; merges && i < rows * sizes.splits; i++) {
            __global const float *state = states + i * STATE;
            const int row = i / sizes.splits;
            const Floats next = LARGER((Floats)state[TOP], top[row]), decay = EXP(top[row] - next), own = EXP(state[TOP] - next);
            top[row] = next, total[row] = total[row] * decay + state[TOTAL] / LANES * own, seen[row] |= (int)state[SEEN];
            EACH_PART(d, VALUE)
                sums[row][d] = sums[row][d] * decay.s0 + LOAD(f32, float, VALUE_LANES, 0, state + d * VALUE_LANES) * own.s0;
        }

        // Each item takes one stretch of the tiles in use, since a CPU streams that fastest.
        int begin = 0, end = merges ? 0 : (sizes.keys - 1) / TILE + 1;
        while (end > 0 && IS_HIDDEN(end - 1)) end--;
        while (begin < end && IS_HIDDEN(begin)) begin++;
        const long tiles = end - begin;
        end = begin + tiles * (split + 1) / splits;
        NO_UNROLL for (int tile = begin + tiles * split / splits; tile < end; tile++) {
            if (IS_HIDDEN(tile)) continue;
            const int first_key = tile * TILE, count = MIN((int)sizes.keys - first_key, TILE);
            Floats scores[MOST_ROWS][STEPS];
            __global const Element *lines[TILE];
            EACH_ROW(row) {
                FIND_LINES(0, k, new_k);
                NO_UNROLL for (int j = 0; j < TILE; j += KEY_LANES) {
                    KeyPart dots[KEY_LANES];
                    UNROLL for (int i = 0; i < KEY_LANES; i++) dots[i] = 0;
                    UNROLL for (int i = 0; i < KEY_LANES; i++) REQUEST(1, v, first_key, VALUE_WIDTH, j + i);
                    NO_UNROLL for (int d = 0; d < KEY_WIDTH / KEY_LANES; d++)
                        UNROLL for (int i = 0; i < KEY_LANES; i++) dots[i] += queries[row][d] * PART(KEY, lines[j + i], d);
#if KEY_LANES > 1
                    ADD_ACROSS_LANES(KeyPart, KEY_LANES, KEY_LANES, dots);
#endif
                    ((KeyPart *)scores[row])[j / KEY_LANES] = dots[0];
                }
            }
            EACH_ROW(row) {
                FIND_LINES(1, v, new_v);
                const float decay = add_tile(TILE_OF(row), scores[row], top + row, total + row).s0;
                ValuePart part[VALUE_WIDTH / VALUE_LANES];
                EACH_PART(d, VALUE) part[d] = 0;
                NO_UNROLL for (int j = 0; j < count; j++) {
                    EACH_PART(d, VALUE) part[d] += ((float *)scores[row])[j] * PART(VALUE, lines[j], d);
                    REQUEST(0, k, first_key + TILE, KEY_WIDTH, j);
                }
                EACH_PART(d, VALUE) sums[row][d] = sums[row][d] * decay + part[d];
            }
        }
        int of_all_rows = ALIVE;
        EACH_ROW(row) of_all_rows &= seen[row];
        if (of_all_rows || splits > 1) break;
    }

    EACH_ROW(row) {
        if (splits > 1) {
            __global float *state = states + (row * sizes.splits + split) * STATE;
            EACH_PART(d, VALUE) STORE(f32, VALUE_LANES, 0, sums[row][d], state + d * VALUE_LANES);
            state[TOP] = top[row].s0, state[TOTAL] = sum_of_lanes(total[row]), state[SEEN] = seen[row];
        } else {
            const float factor = inverse_of(sum_of_lanes(total[row])).s0;
            const uint at = places[row][OUT] + query_numbers[row] * sizes.strides[OUT].query;
            EACH_PART(d, VALUE) STORE(OUT_FORMAT, VALUE_LANES, 0, sums[row][d] * factor, out + at + d * VALUE_LANES);
        }
    }
    END_KERNEL;
}
