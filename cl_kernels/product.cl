// What every GEMM kernel shares: its arguments, the batch, and the epilogue
//
//   results = program(sums, inputs)
//
//   FORMAT            format of both operands
//   SUM, REAL         types of the sums, and of the epilogue
//   LANES             neighbouring columns in one vector of sums
//   OUT_ALIGNED       1: n is a multiple of LANES, and the buffers are aligned to whole vectors
//   BATCH_AXES        batch axes that remain after merging those which broadcast alike
//   INPUTS, RESULTS   how many the program has
//   EACH_INPUT(DO)    DO(index, format, 1 if it differs from row to row, 1 if from column to column) for each
//   EACH_RESULT(DO)   DO(index, format) for each
//   PROGRAM           statements that set `results[i]` from `accumulator` and `input0`, `input1` and so on
//   PROGRAM_LANES     lanes in a Value: LANES, or 1
//   RUN               steps of the kernel's loop over k after which a run ends (see END_RUN), or 0 for a short k
//   M_GROUPS          how many groups divide m, or 0. Their sizes are input 0, and each has its own matrix of B
//   K_GROUPS          the same for k. Each has its own matrix of the result

typedef STORED(FORMAT) Element;
typedef VECTOR(SUM, LANES) Sums;
typedef VECTOR(REAL, LANES) Reals;

// A tile is an array of M0 rows of vectors.
#define ROW_VECTORS (N0 / LANES)
#define EACH_VECTOR(i, v) UNROLL for (int i = 0; i < M0; i++) UNROLL for (int v = 0; v < ROW_VECTORS; v++)

// Totals are touched once in a run, so they are kept out of the registers.
#define DECLARE_TOTALS \
    volatile Sums totals[M0][ROW_VECTORS]; \
    EACH_VECTOR(i, v) totals[i][v] = 0
#define END_RUNS(sums) EACH_VECTOR(i, v) END_RUN(Sums, totals[i][v], sums[i][v])
#define ADD_TOTALS(sums) EACH_VECTOR(i, v) sums[i][v] += totals[i][v]

// Vectors are finished as they move through the tile's first place. So the epilogue is compiled only once,
// and no register is indexed by a variable, which would put the whole tile in memory.
#define MOVE_LEFT(row) UNROLL for (int u = 0; u < ROW_VECTORS - 1; u++) row[u] = row[u + 1]
#define MOVE_ROWS_UP(tile) EACH_VECTOR(i, v) tile[i][v] = tile[i + 1 < M0 ? i + 1 : i][v]

enum { OF_LHS, OF_RHS, OF_INPUTS, OPERANDS = OF_INPUTS + INPUTS };

// Everything that can change without building a new program. A stack of matrices has under 2^31 rows.
typedef struct {
    uint m, n, k, batch;
    uint k_begin, k_end;        // this launch's share of k
    uint lhs_rows, lhs_pitch;   // the stored shape of one matrix, packed or not
    uint rhs_rows, rhs_pitch;
    struct {
        uint size;
        uint stride[OPERANDS];  // in matrices; 0 where the operand is shared
    } axis[BATCH_AXES];         // innermost first
} Sizes;

// Which of its matrices an operand supplies to matrix `z` of the result.
INLINE uint batch_index(const Sizes *sizes, const int operand, uint z)
{
    uint index = 0;
    UNROLL for (int i = 0; i < BATCH_AXES - 1; i++) {
        index += z % sizes->axis[i].size * sizes->axis[i].stride[operand];
        z /= sizes->axis[i].size;
    }
    return index + z * sizes->axis[BATCH_AXES - 1].stride[operand];
}

#define INPUT_PARAMETER(i, format, rows, cols) __global const STORED(format) *in##i,
#define INPUT_ARGUMENT(i, format, rows, cols) in##i,
#define RESULT_PARAMETER(i, format) __global STORED(format) *out##i,
#define RESULT_ARGUMENT(i, format) out##i,
// Each ends in a comma.
#define EPILOGUE_PARAMETERS EACH_INPUT(INPUT_PARAMETER) EACH_RESULT(RESULT_PARAMETER)
#define EPILOGUE_ARGUMENTS EACH_INPUT(INPUT_ARGUMENT) EACH_RESULT(RESULT_ARGUMENT)

// A tile's part of the product.
typedef struct {
    uint row, end_row;    // no tile reaches past the end of its group
    uint k_begin, k_end;
    uint group;           // to add to the index of B's matrix
} Share;

// Each group of rows starts a tile, and so do the rows after the last. This many always suffice.
INLINE uint count_tiles(const Sizes *sizes, const uint height)
{
    const uint tiles = (sizes->m + (M_GROUPS + 1) * (height - 1)) / height;
    return M_GROUPS ? MIN(tiles, sizes->m) : tiles;
}

// An item's part of `size`, in whole tiles, where those along an axis of the grid share it evenly. Only a CPU's
// launch is never cut into pieces, so only there is the grid whole.
#define EVEN_PART(size, tile, axis) ((((size) - 1) / (tile) / get_global_size(axis) + 1) * (tile))

// Of tile number `tile` down matrix `z`. A tile that is not needed starts at m or later.
INLINE Share find_share(EACH_INPUT(INPUT_PARAMETER) const Sizes *sizes, const uint z, uint tile, const uint height)
{
    Share share = {tile * height, sizes->m, sizes->k_begin, sizes->k_end, 0};
#if M_GROUPS
    in0 += batch_index(sizes, OF_INPUTS, z);
    uint begin = 0;
    NO_UNROLL for (; share.group < M_GROUPS; share.group++) {
        const uint size = MIN(in0[share.group] > 0 ? (uint)in0[share.group] : 0, sizes->m - begin);
        if (tile * height < size) {
            share.end_row = begin + size;
            break;
        }
        tile -= (size + height - 1) / height;
        begin += size;
    }
    share.row = begin + tile * height;
    if (share.group == M_GROUPS) share.group = 0, share.k_end = share.k_begin;  // an empty sum
#elif K_GROUPS
    __global const int *const own = in0 + batch_index(sizes, OF_INPUTS, z);
    uint begin = 0, end = 0;
    NO_UNROLL for (__global const int *size = own - z % K_GROUPS; size <= own; size++) {
        begin = end;
        end += MIN(*size > 0 ? (uint)*size : 0, sizes->k - begin);
    }
    share.k_begin = clamp(begin, sizes->k_begin, sizes->k_end);
    share.k_end = clamp(end, sizes->k_begin, sizes->k_end);
#endif
    return share;
}
#define FIND_SHARE(sizes, z, tile, height) find_share(EACH_INPUT(INPUT_ARGUMENT) sizes, z, tile, height)

// The first `count` elements at `p`, which may be all LANES of them, and zeros after.
#define LOAD_UP_TO(format, type, aligned, count, p, result) \
    if ((aligned) || (count) >= LANES) { \
        result = LOAD(format, type, LANES, aligned, p); \
    } else { \
        type some[LANES]; \
        UNROLL for (int i = 0; i < LANES; i++) some[i] = i < (count) ? LOAD(format, type, 1, 0, p + i) : 0; \
        result = GATHER(type, LANES, some, 0); \
    }

// Lanes `begin` to `end` of `value`, which may be all of them.
#define STORE_BETWEEN(format, begin, end, value, p) \
    if (OUT_ALIGNED || ((begin) <= 0 && (end) >= LANES)) { \
        STORE(format, LANES, OUT_ALIGNED, value, p); \
    } else { \
        REAL some[LANES]; \
        SCATTER(REAL, LANES, value, some, 0); \
        UNROLL for (int i = 0; i < LANES; i++) \
            if (i >= (begin) && i < (end)) STORE(format, 1, 0, some[i], p + i); \
    }

typedef VECTOR(REAL, PROGRAM_LANES) Value;

// Runs the program on the lanes from (row, col) on, of which the first `count` lie within the matrix.
INLINE void run_program(EACH_INPUT(INPUT_PARAMETER) const Sizes *sizes, const uint z, const uint row, const uint col,
                        const int count, const Value accumulator, Value results[RESULTS])
{
#if PROGRAM_LANES == 1
#define LOAD_LANES(format, p, result) result = LOAD(format, REAL, 1, 0, p);
#else
#define LOAD_LANES(format, p, result) LOAD_UP_TO(format, REAL, OUT_ALIGNED, count, p, result)
#endif
#define LOAD_INPUT(index, format, rows, cols) \
    Value input##index; \
    in##index += (size_t)(batch_index(sizes, OF_INPUTS + index, z) * (rows ? sizes->m : 1) + (rows ? row : 0)) \
                 * (cols ? sizes->n : 1); \
    if (cols) { LOAD_LANES(format, in##index + col, input##index) } \
    else input##index = LOAD(format, REAL, 1, 0, in##index);
    EACH_INPUT(LOAD_INPUT)
    PROGRAM
}

// Finishes lanes `begin` to `end` of the vector of matrix `z` that starts at (row, col).
INLINE void finish_lanes(EPILOGUE_PARAMETERS const Sizes *sizes, const uint z, const uint row, const uint col,
                         const int begin, const int end, const Sums sums)
{
    if (begin >= LANES || end <= 0) return;

    Reals results[RESULTS];
#if PROGRAM_LANES == LANES
    run_program(EACH_INPUT(INPUT_ARGUMENT) sizes, z, row, col, end, CONVERT(REAL, LANES, sums), results);
#else
    // A GPU takes lanes one by one: it gains nothing from vectors, and would need registers for the temporaries
    // of every lane. Each result's lanes start as the sums, and are replaced in order.
    REAL lanes[RESULTS][LANES];
    UNROLL for (int r = 0; r < RESULTS; r++) SCATTER(REAL, LANES, CONVERT(REAL, LANES, sums), lanes[r], 0);
    NO_UNROLL for (int current = 0; current < MIN(end, LANES); current++) {
        REAL accumulator = 0, values[RESULTS];
        UNROLL for (int i = 0; i < LANES; i++) accumulator = i == current ? lanes[0][i] : accumulator;
        run_program(EACH_INPUT(INPUT_ARGUMENT) sizes, z, row, col + current, 1, accumulator, values);
        UNROLL for (int r = 0; r < RESULTS; r++)
            UNROLL for (int i = 0; i < LANES; i++) lanes[r][i] = i == current ? values[r] : lanes[r][i];
    }
    UNROLL for (int r = 0; r < RESULTS; r++) results[r] = GATHER(REAL, LANES, lanes[r], 0);
#endif

    const size_t offset = (size_t)(z * sizes->m + row) * sizes->n + col;
#define STORE_RESULT(index, format) STORE_BETWEEN(format, begin, end, results[index], out##index + offset)
    EACH_RESULT(STORE_RESULT)
}

// The same, but for columns before `first_col` or past n.
INLINE void finish_vector(EPILOGUE_PARAMETERS const Sizes *sizes, const uint z, const uint row,
                          const uint col, const uint first_col, const Sums sums)
{
    finish_lanes(EPILOGUE_ARGUMENTS sizes, z, row, col, first_col - col, sizes->n - col, sums);
}
