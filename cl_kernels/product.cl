// What every GEMM kernel shares: its arguments, the batch, and the epilogue
//
//   out = activate(alpha * sums + beta * c)
//
//   FORMAT, OUT_FORMAT      formats of both operands, and of the result
//   C_FORMAT                format of c; undefined if there is none
//   PREACTIVATION_FORMAT    if defined, the activation's input is stored too
//   SUM, REAL               types of the sums, and of the epilogue
//   LANES                   neighbouring columns in one vector of sums
//   OUT_ALIGNED             1: n is a multiple of LANES, and the buffers are aligned to whole vectors
//   BATCH_AXES              batch axes that remain after merging those which broadcast alike
//   ACTIVATION              the body of a function of `Value x`
//   ACTIVATION_LANES        lanes in a Value: LANES, or 1

typedef STORED(FORMAT) Element;
typedef VECTOR(SUM, LANES) Sums;
typedef VECTOR(REAL, LANES) Reals;

// A tile is an array of M0 rows of vectors.
#define ROW_VECTORS (N0 / LANES)
#define EACH_VECTOR(i, v) UNROLL for (int i = 0; i < M0; i++) UNROLL for (int v = 0; v < ROW_VECTORS; v++)

// Vectors are finished as they move through the tile's first place. So the epilogue is compiled only once,
// and no register is indexed by a variable, which would put the whole tile in memory.
#define MOVE_LEFT(row) UNROLL for (int u = 0; u < ROW_VECTORS - 1; u++) row[u] = row[u + 1]
#define MOVE_ROWS_UP(tile) EACH_VECTOR(i, v) tile[i][v] = tile[i + 1 < M0 ? i + 1 : i][v]

enum { OF_LHS, OF_RHS, OF_C, OF_ALPHA, OF_BETA, OPERANDS };

// Everything that can change without building a new program. A stack of matrices has under 2^31 rows.
typedef struct {
    uint m, n, k, batch;
    uint k_begin, k_end;        // this launch's share of k
    uint lhs_rows, lhs_pitch;   // the stored shape of one matrix, packed or not
    uint rhs_rows, rhs_pitch;
    uint c_rows, c_cols;        // 1 where c is broadcast
    struct {
        uint size;
        uint stride[OPERANDS];  // in matrices; 0 where the operand is shared
    } axis[BATCH_AXES];         // innermost first
} Sizes;

// Which of its matrices, or scalars, an operand supplies to matrix `z` of the result.
INLINE uint batch_index(const Sizes *sizes, const int operand, uint z)
{
    uint index = 0;
    UNROLL for (int i = 0; i < BATCH_AXES - 1; i++) {
        index += z % sizes->axis[i].size * sizes->axis[i].stride[operand];
        z /= sizes->axis[i].size;
    }
    return index + z * sizes->axis[BATCH_AXES - 1].stride[operand];
}

#ifdef C_FORMAT
#define HAS_C 1
#else
#define HAS_C 0
#define C_FORMAT f32
#endif

#ifdef PREACTIVATION_FORMAT
#define HAS_PREACTIVATION 1
#else
#define HAS_PREACTIVATION 0
#define PREACTIVATION_FORMAT f32
#endif

// Absent arrays are null. A null alpha or beta is 1.
#define EPILOGUE_PARAMETERS \
    __global const STORED(C_FORMAT) *c, \
    __global const REAL *alpha, \
    __global const REAL *beta, \
    __global STORED(OUT_FORMAT) *out, \
    __global STORED(PREACTIVATION_FORMAT) *preactivation
#define EPILOGUE_ARGUMENTS c, alpha, beta, out, preactivation

typedef VECTOR(REAL, ACTIVATION_LANES) Value;

INLINE Value activation(const Value x)
{
    ACTIVATION
}

// Activates at least the first `count` lanes. A GPU takes them one by one: it gains nothing from vectors,
// and would need registers for the temporaries of every lane.
INLINE Reals activate(const Reals x, const int count)
{
#if ACTIVATION_LANES == LANES
    return activation(x);
#else
    REAL lanes[LANES];
    SCATTER(REAL, LANES, x, lanes, 0);
    NO_UNROLL for (int current = 0; current < count; current++) {
        REAL value = 0;
        UNROLL for (int i = 0; i < LANES; i++) value = i == current ? lanes[i] : value;
        value = activation(value);
        UNROLL for (int i = 0; i < LANES; i++) lanes[i] = i == current ? value : lanes[i];
    }
    return GATHER(REAL, LANES, lanes, 0);
#endif
}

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

// Finishes the vector of matrix `z` that starts at (row, col), but for columns before `first_col` or past n.
INLINE void finish_vector(EPILOGUE_PARAMETERS, const Sizes *sizes, const uint z, const uint row,
                          const uint col, const uint first_col, const Sums sums)
{
    const int begin = first_col - col, end = sizes->n - col;
    if (begin >= LANES || end <= 0) return;

    Reals value = CONVERT(REAL, LANES, sums) * (alpha ? alpha[batch_index(sizes, OF_ALPHA, z)] : 1);
    const REAL c_weight = HAS_C && beta ? beta[batch_index(sizes, OF_BETA, z)] : 1;
    if (HAS_C && c_weight != 0) {  // with beta = 0, a NaN in c must not reach the result
        const uint c_row = batch_index(sizes, OF_C, z) * sizes->c_rows + MIN(row, sizes->c_rows - 1);
        c += (size_t)c_row * sizes->c_cols;
        Reals addend;
        if (sizes->c_cols == 1) addend = LOAD(C_FORMAT, REAL, 1, 0, c);
        else LOAD_UP_TO(C_FORMAT, REAL, OUT_ALIGNED, end, c + col, addend)
        value += c_weight * addend;
    }

    const size_t offset = (size_t)(z * sizes->m + row) * sizes->n + col;
    if (HAS_PREACTIVATION) {
        STORE_BETWEEN(PREACTIVATION_FORMAT, begin, end, value, preactivation + offset)
    }
    value = activate(value, MIN(col + LANES, sizes->n) - col);
    STORE_BETWEEN(OUT_FORMAT, begin, end, value, out + offset)
}
