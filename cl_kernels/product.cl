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
//   ACTIVATION              the body of a function of `Reals x`

typedef STORED(FORMAT) Element;
typedef VECTOR(SUM, LANES) Sums;
typedef VECTOR(REAL, LANES) Reals;

// Which matrix, or scalar, each operand supplies.
typedef struct {
    uint lhs, rhs, c, alpha, beta;
} Sources;

// Everything that can change without building a new program.
typedef struct {
    uint m, n, k, batch;
    uint k_begin, k_end;        // this launch's share of k
    uint lhs_rows, lhs_pitch;   // the stored shape of one matrix, packed or not
    uint rhs_rows, rhs_pitch;
    uint c_rows, c_cols;        // 1 where c is broadcast
    struct {
        uint size;
        Sources stride;         // 0 where the operand is shared
    } axis[BATCH_AXES];         // innermost first
} Sizes;

INLINE Sources find_sources(const Sizes sizes, uint z)
{
    Sources at = {0, 0, 0, 0, 0};
    UNROLL for (int i = 0; i < BATCH_AXES; i++) {
        const uint position = i == BATCH_AXES - 1 ? z : z % sizes.axis[i].size;
        const Sources stride = sizes.axis[i].stride;
        at.lhs += position * stride.lhs;
        at.rhs += position * stride.rhs;
        at.c += position * stride.c;
        at.alpha += position * stride.alpha;
        at.beta += position * stride.beta;
        z /= sizes.axis[i].size;
    }
    return at;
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
    __global const STORED(C_FORMAT) *restrict c, \
    __global const REAL *restrict alpha, \
    __global const REAL *restrict beta, \
    __global STORED(OUT_FORMAT) *restrict out, \
    __global STORED(PREACTIVATION_FORMAT) *restrict preactivation
#define EPILOGUE_ARGUMENTS c, alpha, beta, out, preactivation

INLINE Reals activate(const Reals x)
{
    ACTIVATION
}

// Finishes the vector of matrix `z` that starts at (row, col), leaving out columns before `first_col` or past n.
INLINE void finish_vector(EPILOGUE_PARAMETERS, const Sizes sizes, const Sources at, const uint z,
                          const uint row, const uint col, const uint first_col, const Sums sums)
{
    if (col >= sizes.n || col + LANES <= first_col) return;
    const bool whole = OUT_ALIGNED || (col >= first_col && col + LANES <= sizes.n);
#define EACH_OWN_LANE(i) UNROLL for (int i = 0; i < LANES; i++) if (col + i >= first_col && col + i < sizes.n)
#define STORE_OWN_LANES(format, value, p) \
    if (whole) STORE(format, LANES, OUT_ALIGNED, value.all, p); \
    else EACH_OWN_LANE(i) STORE(format, 1, 0, value.lane[i], p + i)

    LANES_OF(REAL, LANES) value;
    value.all = CONVERT(REAL, LANES, sums) * (alpha ? alpha[at.alpha] : 1);

    const REAL c_weight = HAS_C && beta ? beta[at.beta] : 1;
    if (HAS_C && c_weight != 0) {  // with beta = 0, a NaN in c must not reach the result
        c += ((size_t)at.c * sizes.c_rows + MIN(row, sizes.c_rows - 1)) * sizes.c_cols;
        LANES_OF(REAL, LANES) addend;
        addend.all = 0;
        if (sizes.c_cols == 1) addend.all = LOAD(C_FORMAT, REAL, 1, 0, c);
        else if (whole) addend.all = LOAD(C_FORMAT, REAL, LANES, OUT_ALIGNED, c + col);
        else EACH_OWN_LANE(i) addend.lane[i] = LOAD(C_FORMAT, REAL, 1, 0, c + col + i);
        value.all += c_weight * addend.all;
    }

    const size_t offset = ((size_t)z * sizes.m + row) * sizes.n + col;
    if (HAS_PREACTIVATION) {
        STORE_OWN_LANES(PREACTIVATION_FORMAT, value, preactivation + offset);
    }
    value.all = activate(value.all);
    STORE_OWN_LANES(OUT_FORMAT, value, out + offset);
}
