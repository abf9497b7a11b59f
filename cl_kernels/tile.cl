// Adds one block of k to an M0 x N0 tile of sums that is held in registers.
//
//   M0, N0, K0     rows and columns of the tile, and values of k in a block
//   DOT_PRODUCTS   1: both operands run along k, and each sum is kept as a vector of partial sums
//
// Sums are written `sum += a * b`. Compilers contract that to one fma where the hardware has one,
// whereas fma() would be emulated where it has not (Midgard, older CPUs).

// The first run of the current block of each operand, and the distance to the next run.
#define BLOCK_PARAMETERS \
    LhsCursor a, const size_t a_stride, RHS_PARAMETER, RhsCursor b, const RhsDistance b_stride
#define BLOCK_ARGUMENTS a, a_stride, rhs, b, b_stride

#define FIND_RUNS(Cursor, runs, count, first, stride) \
    Cursor runs[count]; \
    runs[0] = first; \
    UNROLL for (int i = 1; i < count; i++) runs[i] = runs[i - 1] + stride

#define A_BLOCK SUM a_block[LHS_RUNS][LHS_K_FASTEST ? K0 : M0]
#define B_BLOCK SUM b_block[N0][K0]

// Outer product number `j` of a block. Each vector is loaded just before its first use, which keeps few
// registers live. One that runs along k then waits in `a_block` or `b_block` for the next values of j.
INLINE void add_outer_product(Sums sums[M0][ROW_VECTORS], A_BLOCK, B_BLOCK, const LhsCursor *a_runs,
                              RHS_PARAMETER, const RhsCursor *b_runs, const int j)
{
    Sums b_row[ROW_VECTORS];
#if RHS_K_FASTEST
    SUM b_values[N0];
    UNROLL for (int i = 0; i < N0; i++) {
        if (j % RHS_LANES == 0) SCATTER(SUM, RHS_LANES, read_rhs(rhs, b_runs[i], j), b_block[i], j);
        b_values[i] = b_block[i][j];
    }
    UNROLL for (int v = 0; v < ROW_VECTORS; v++) b_row[v] = GATHER(SUM, LANES, b_values, v * LANES);
#else
    UNROLL for (int v = 0; v < ROW_VECTORS; v++) b_row[v] = read_rhs(rhs, b_runs[j], v * LANES);
#endif
    UNROLL for (int i = 0; i < M0; i++) {
        const int run = LHS_K_FASTEST ? i : j, along = LHS_K_FASTEST ? j : i;
        if (along % LHS_LANES == 0) SCATTER(SUM, LHS_LANES, read_lhs(a_runs[run], along), a_block[run], along);
        UNROLL for (int v = 0; v < ROW_VECTORS; v++) sums[i][v] += a_block[run][along] * b_row[v];
    }
}

INLINE void add_runs(Sums sums[M0][ROW_VECTORS], const LhsCursor *a_runs, RHS_PARAMETER, RhsCursor b,
                     const RhsDistance b_stride)
{
    FIND_RUNS(RhsCursor, b_runs, RHS_RUNS, b, b_stride);
    A_BLOCK;
    B_BLOCK;
    // Written out, up to the largest K0, because Mesa does not unroll a loop with so long a body.
#define ONE(j) if (j < K0) add_outer_product(sums, a_block, b_block, a_runs, rhs, b_runs, j)
#define FOUR(j) ONE(j); ONE(j + 1); ONE(j + 2); ONE(j + 3)
    FOUR(0); FOUR(4); FOUR(8); FOUR(12);
}

INLINE void add_outer_products(Sums sums[M0][ROW_VECTORS], BLOCK_PARAMETERS)
{
    FIND_RUNS(LhsCursor, a_runs, LHS_RUNS, a, a_stride);
    add_runs(sums, a_runs, rhs, b, b_stride);
}

#if DOT_PRODUCTS
// M0 x N0 dot products, lane by lane: SIMD hardware would otherwise spend its time transposing B.
INLINE void add_dot_products(RhsVector dots[M0][N0], BLOCK_PARAMETERS)
{
    FIND_RUNS(LhsCursor, a_runs, M0, a, a_stride);
    FIND_RUNS(RhsCursor, b_runs, N0, b, b_stride);
    UNROLL for (int j = 0; j < K0; j += RHS_LANES) {
        LhsVector a_vectors[M0];
        UNROLL for (int i = 0; i < M0; i++) a_vectors[i] = read_lhs(a_runs[i], j);
        UNROLL for (int col = 0; col < N0; col++) {
            const RhsVector b_vector = read_rhs(rhs, b_runs[col], j);
            UNROLL for (int i = 0; i < M0; i++) dots[i][col] += a_vectors[i] * b_vector;
        }
    }
}

INLINE void collect_dot_products(Sums sums[M0][ROW_VECTORS], RhsVector dots[M0][N0])
{
    UNROLL for (int i = 0; i < M0; i++) {
        SUM totals[N0];
        UNROLL for (int col = 0; col < N0; col++) {
            SUM parts[RHS_LANES];
            SCATTER(SUM, RHS_LANES, dots[i][col], parts, 0);
            totals[col] = 0;
            UNROLL for (int j = 0; j < RHS_LANES; j++) totals[col] += parts[j];
        }
        UNROLL for (int v = 0; v < ROW_VECTORS; v++) sums[i][v] += GATHER(SUM, LANES, totals, v * LANES);
    }
}
#endif

// The first `count` values of k in a block, one at a time. Padding is never multiplied, whatever it holds.
INLINE void add_leftover(Sums sums[M0][ROW_VECTORS], BLOCK_PARAMETERS, const int count)
{
    NO_UNROLL for (int j = 0; j < count; j++) {
        Sums b_row[ROW_VECTORS];
#if RHS_K_FASTEST
        FIND_RUNS(RhsCursor, b_runs, N0, b, b_stride);
        SUM b_values[N0];
        UNROLL for (int i = 0; i < N0; i++) b_values[i] = read_rhs_element(rhs, b_runs[i], j);
        UNROLL for (int v = 0; v < ROW_VECTORS; v++) b_row[v] = GATHER(SUM, LANES, b_values, v * LANES);
#else
        UNROLL for (int v = 0; v < ROW_VECTORS; v++) b_row[v] = read_rhs(rhs, b, v * LANES);
        b += b_stride;
#endif
        FIND_RUNS(LhsCursor, a_elements, M0, a, (LHS_K_FASTEST ? a_stride : sizeof(Element)));
        EACH_VECTOR(i, v) sums[i][v] += read_element(a_elements[i], 0) * b_row[v];
        a += LHS_K_FASTEST ? sizeof(Element) : a_stride;
    }
}

// For the tile at (row, col), but only its rows from `first_row` to `end_row`, and its columns from `first_col`.
INLINE void finish_tile(EPILOGUE_PARAMETERS const Sizes *sizes, const uint z, const uint row, const uint col,
                        const uint first_row, const uint end_row, const uint first_col, Sums sums[M0][ROW_VECTORS])
{
    NO_UNROLL for (uint out_row = row; out_row < MIN(row + M0, end_row); out_row++) {
        NO_UNROLL for (int v = 0; v < ROW_VECTORS; v++) {
            if (out_row >= first_row)
                finish_vector(EPILOGUE_ARGUMENTS sizes, z, out_row, col + v * LANES, first_col, sums[0][0]);
            MOVE_LEFT(sums[0]);
        }
        MOVE_ROWS_UP(sums);
    }
}
